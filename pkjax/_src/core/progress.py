"""Progress bars on standard error, updated from Python or from compiled loops."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from tqdm import tqdm

from pkjax._src.core.pytree import Pytree
from pkjax._src.core.validation import AnyArray

_BARS_BY_HANDLE: dict[int, tqdm] = {}
_HANDLE_COUNTER = itertools.count()


def make_progress_bar(
    description: str, total: int, enabled: bool, items: Iterable[Any] | None = None
) -> tqdm:
    bar_format = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    return tqdm(items, desc=description, total=total, disable=not enabled, bar_format=bar_format, leave=False)


def _advance_bar(handle: Int[Array, ""], increment: Float[Array, ""], dependency: object) -> None:
    if (bar := _BARS_BY_HANDLE.get(int(handle))) is not None:
        bar.update(min(float(increment), bar.total - bar.n))


class ProgressCallback(Pytree):
    """Updates a bar from a compiled loop. `handle` is a leaf, so a new bar causes no recompilation."""

    handle: Int[AnyArray, ""] | np.int32 | None = None

    def __call__(self, increment: float, dependency: AnyArray) -> None:
        """Advance the bar by `increment`, a fraction of one job, once `dependency` is computed."""
        if self.handle is not None:
            jax.debug.callback(_advance_bar, self.handle, np.float32(increment), dependency)


@contextlib.contextmanager
def open_progress_callback(description: str, job_count: int, enabled: bool) -> Iterator[ProgressCallback]:
    """Yield a callback for a bar of `job_count` jobs. It does nothing unless `enabled`."""
    handle = next(_HANDLE_COUNTER)
    with make_progress_bar(description, job_count, enabled) as _BARS_BY_HANDLE[handle]:
        try:
            yield ProgressCallback(np.int32(handle) if enabled else None)
        finally:
            del _BARS_BY_HANDLE[handle]
