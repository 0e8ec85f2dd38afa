"""Interleaved timing of several implementations, so that background load affects all of them equally."""

import statistics
import time
from collections.abc import Callable, Mapping


def measure_interleaved(
    implementations: Mapping[str, Callable[[], object]], round_count: int, should_warm_up: bool = True
) -> dict[str, float]:
    """Return the median seconds of each of `implementations` over `round_count` rounds, after an optional warm-up.

    An implementation that uses a GPU must synchronize before it returns.
    """
    warm_up_count = 1 if should_warm_up else 0
    durations: dict[str, list[float]] = {name: [] for name in implementations}
    for _ in range(warm_up_count + round_count):
        for name, implementation in implementations.items():
            start = time.perf_counter()
            implementation()
            durations[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples[warm_up_count:]) for name, samples in durations.items()}


def print_speedups(title: str, durations: Mapping[str, float]) -> None:
    """Print `title` and `durations`, in seconds, with each entry's speedup over the first."""
    (baseline_name, baseline_seconds), *others = durations.items()
    speedups = "; ".join(f"{name} {seconds:.3g} s, {baseline_seconds / seconds:.1f}x" for name, seconds in others)
    print(f"{title}: {baseline_name} {baseline_seconds:.3g} s; {speedups}", flush=True)
