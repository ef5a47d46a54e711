"""Time a pkjax call and its peers on the same data, and check each result."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

TABLE_HEADER = (
    "| Row | Work | Call | First call | pkjax | Best peer | Peer's time | Ratio | Target | Ceiling |\n"
    + "|---" * 10
    + "|"
)

_compile_seconds: list[float] = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, seconds, **_: _compile_seconds.append(seconds)
)


def _time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    start_time = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start_time, result


def measure_call(
    name: str,
    function: Callable[[], Any],
    is_correct: Callable[[Any], bool],
    min_total_seconds: float = 2,
    max_repeat_seconds: float = 10,
) -> tuple[float, float]:
    """Return the seconds of the first call of `function`, and the median seconds of the later calls.

    Repeats until the later calls total `min_total_seconds`, at most 31 times. A first call that exceeds
    `max_repeat_seconds`, excluding compilation, is not repeated: its time is returned as the median too.
    """
    # Wait for the worker threads of the previously timed library to stop busy-waiting.
    time.sleep(0.3)
    _compile_seconds.clear()
    first_seconds, result = _time_call(function)
    if not is_correct(result):
        raise AssertionError(f"{name} returned an incorrect result: {result}")
    durations = [first_seconds] if first_seconds - sum(_compile_seconds) > max_repeat_seconds else []
    while not durations or (sum(durations) < min_total_seconds and len(durations) < 31):
        durations.append(_time_call(function)[0])
    return first_seconds, statistics.median(durations)


def format_duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def format_target(target: object, is_missed: bool) -> str:
    return f"{target}, missed" if is_missed else str(target)


def print_comparison(
    row: str,
    description: str,
    pkjax_calls: dict[str, Callable],
    peers: dict[str, Callable],
    is_correct: Callable,
    target_speedup: int,
    min_seconds: float | None = None,
) -> None:
    """Print a table row for each of `pkjax_calls`, with its speedup over the fastest of `peers`.

    `min_seconds` is the lower bound on the time that the device's peak rates imply.
    """
    peer_seconds = {name: measure_call(name, function, is_correct)[1] for name, function in peers.items()}
    fastest_peer = min(peer_seconds, key=peer_seconds.__getitem__)
    for mode, function in pkjax_calls.items():
        first_seconds, median_seconds = measure_call(f"pkjax {mode}", function, is_correct)
        speedup = peer_seconds[fastest_peer] / median_seconds
        target_cell = format_target(f"{target_speedup}x", speedup < target_speedup)
        cells = (
            row,
            description,
            mode,
            format_duration(first_seconds),
            format_duration(median_seconds),
            fastest_peer,
            format_duration(peer_seconds[fastest_peer]),
            f"{speedup:,.1f}x",
            target_cell,
        )
        ceiling_fraction = "" if min_seconds is None else f"{min_seconds / median_seconds:.0%}"
        print("|", " | ".join(cells), "|", ceiling_fraction, "|", flush=True)
