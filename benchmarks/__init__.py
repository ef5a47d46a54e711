"""Speed and memory of pkjax and of its peer libraries. Run `python -m benchmarks`."""

import os

# These variables select an older OpenBLAS kernel, which slows the peers. Unset them before importing NumPy.
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_name, None)
