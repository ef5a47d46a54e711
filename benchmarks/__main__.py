"""Run the benchmarks that `--only` selects, or all of them, and print Markdown tables."""

import argparse
import os
import platform

import jax

from benchmarks import (
    brackets,
    first_calls,
    fits,
    intervals,
    iteration,
    logs,
    online,
    policies,
    products,
    public_calls,
    responses,
    scale,
    searches,
    sepsis,
    sizes,
)
from benchmarks.ceilings import measure_ceilings
from benchmarks.timing import TABLE_HEADER

BENCHMARKS = {
    "1": products.benchmark_gram_product,
    "2": responses.compare_with_cvxpy,
    "3": responses.compare_with_eigh,
    "4": responses.compare_with_numpy,
    "5": fits.benchmark_exact_fit,
    "6": fits.benchmark_low_rank_fit,
    "7": iteration.compare_with_kernel_ridge,
    "8": iteration.compare_with_numpy,
    "9": searches.compare_with_adam,
    "10": brackets.compare_with_cvxpy,
    "first-calls": first_calls.benchmark_first_calls,
    "sizes": sizes.count_compiling_sizes,
    "many-sizes": sizes.measure_many_sizes,
    "memory": scale.measure_scratch_memory,
    "large": scale.benchmark_large_inputs,
    "commands": scale.benchmark_commands,
    "calls": public_calls.benchmark_input_sizes,
    "kinds": public_calls.benchmark_input_variants,
    "brackets": brackets.benchmark_brackets,
    "episodic": brackets.measure_episodic_price,
    "policies": searches.benchmark_policy_search,
    "throughput": searches.measure_throughput,
    "designs": searches.benchmark_sphere_designs,
    "control": policies.measure_returns,
    "regret": policies.measure_regret,
    "weights": logs.compare_with_peers,
    "auto": logs.measure_default_coverage,
    "lalonde": logs.benchmark_lalonde,
    "intervals": intervals.benchmark_intervals,
    "interval-scale": intervals.benchmark_scale,
    "exploration": online.benchmark_exploration,
    "online": online.benchmark_learning,
    "sepsis-intervals": sepsis.measure_interval_coverage,
    "sepsis-searches": sepsis.benchmark_searches,
    "sepsis-design": sepsis.benchmark_complexity,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Prints Markdown tables.")
parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS, help="rows or tables to run")
selected_names = parser.parse_args().only
print(
    f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, "
    f"Python {platform.python_version()}, jax {jax.__version__}\n"
)
if any(name.isdigit() for name in selected_names):
    print(f"{measure_ceilings()}\n\n{TABLE_HEADER}")
for name, run_benchmark in BENCHMARKS.items():
    if name in selected_names:
        run_benchmark()
