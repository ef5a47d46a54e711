"""Memory limits from cgroups."""

import jax
import numpy as np
import pytest

import pkjax as pk
from pkjax._src.core import devices

pytestmark = pytest.mark.no_xla_optimizations


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "1000"}, [1000]),
        ("0::/job/step", {"job/memory.max": "2000", "job/step/memory.max": "max"}, [2000]),
        ("4:memory:/docker/a\n1:cpu:/", {"memory/memory.limit_in_bytes": "3000"}, [3000]),
        (None, {}, []),
    ],
)
def test_read_cgroup_limits_finds_the_group_and_its_ancestors(membership, files, expected, tmp_path):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert devices.read_cgroup_limits(tmp_path) == expected


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator reports its own memory")
def test_gram_refuses_a_matrix_above_the_cgroup_limit(monkeypatch):
    monkeypatch.setattr(devices, "read_cgroup_limits", lambda: [10**6])
    monkeypatch.setattr(devices, "get_device_memory", devices.get_device_memory.__wrapped__)
    with pytest.raises(MemoryError, match="1,000 by 1,000"):
        pk.gram(pk.kernels.Delta(), np.arange(1000))
