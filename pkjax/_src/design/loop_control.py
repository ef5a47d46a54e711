"""Host-side control of the design loops: stopping criteria, key streams and BLAS threads."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator

import jax
from jaxtyping import Array
from threadpoolctl import threadpool_limits

from pkjax._src.core.validation import draw_key, make_numpy_rng
from pkjax._src.search.search_problem import SearchProblem

# Eigendecompositions of blocks up to this size gain nothing from a second thread.
_MAX_SINGLE_THREADED_SIZE = 256


def iterate_keys(key: Array) -> Iterator[Array]:
    """Yield independent keys from the concrete `key`. Unlike `jax.random.split`, it compiles nothing."""
    rng, shape, impl = make_numpy_rng(key), jax.random.key_data(key).shape, jax.random.key_impl(key)
    while True:
        yield draw_key(rng, shape, impl)


def limit_blas_threads(problem: SearchProblem) -> contextlib.AbstractContextManager[object]:
    """Use one BLAS thread for small blocks. Idle BLAS threads spin on the cores that XLA needs."""
    if problem.nu.indices.shape[1] > _MAX_SINGLE_THREADED_SIZE:
        return contextlib.nullcontext()
    return threadpool_limits(1, user_api="blas")


class StoppingCriteria:
    """The round and time limits for one eps.

    `progress_callback` receives the completed fraction of the run and the current response.
    """

    def __init__(
        self, max_rounds: int | None, max_seconds: float, progress_callback: Callable[[float, float], None]
    ) -> None:
        self.max_rounds = max_rounds
        self.is_interrupted = False
        self._max_seconds = max_seconds
        self._progress_callback = progress_callback
        self.reset_deadline()

    def reset_deadline(self) -> None:
        self._deadline = time.monotonic() + self._max_seconds
        self._completed_fraction = 0.0

    @property
    def should_stop(self) -> bool:
        return self.is_interrupted or time.monotonic() >= self._deadline

    def report_progress(self, response: float) -> None:
        self._progress_callback(self._completed_fraction, response)

    def iterate_rounds(self, round_count: int, end_fraction: float) -> Iterator[tuple[float, float]]:
        """Yield each round's start and end, as fractions of a stage of at most `round_count` rounds.

        The stage covers the run from its completed fraction to `end_fraction`. If the remaining rounds would
        exceed that part of the time limit, the stride grows, so that schedules still reach their end.
        """
        stage_start, start_fraction = time.monotonic(), self._completed_fraction
        stage_fraction = end_fraction - start_fraction
        timeout = math.inf
        if self._max_seconds < math.inf:
            timeout = (self._deadline - stage_start) * stage_fraction / (1 - start_fraction)
        progress, stride = 0.0, 1 / round_count
        while progress < 1 - 1e-9 and not self.should_stop:
            round_start = time.monotonic()
            yield progress, min(progress + stride, 1)
            now = time.monotonic()
            progress += stride
            self._completed_fraction = start_fraction + stage_fraction * min(progress, 1) * (1 - 1e-9)
            if now - stage_start >= timeout:
                return
            # The first round includes compilation, so its duration does not predict the others'.
            if progress > stride:
                relative_duration = (now - round_start) / (stage_start + timeout - now)
                stride = max(1 / round_count, (1 - progress) * relative_duration)

    @contextlib.contextmanager
    def catch_interrupt(self) -> Iterator[None]:
        """Set `is_interrupted` on the first SIGINT. A second one raises `KeyboardInterrupt`."""
        default_handler = signal.default_int_handler
        is_main_thread = threading.current_thread() is threading.main_thread()
        if not is_main_thread or signal.getsignal(signal.SIGINT) != default_handler:
            yield
            return

        def handle_interrupt(*_: object) -> None:
            self.is_interrupted = True
            signal.signal(signal.SIGINT, default_handler)

        signal.signal(signal.SIGINT, handle_interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, default_handler)
