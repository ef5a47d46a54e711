"""`estimate`'s confidence intervals: coverage on simulated data, LaLonde's trial, and speed against peers."""

import itertools

import causaldata
import cvxpy as cp
import numpy as np
from scipy import linalg, stats
from scipy.spatial.distance import cdist

import pkjax as pk
from benchmarks import shifts
from benchmarks.timing import format_duration, measure_call, print_comparison


def measure_default_coverage(seed_count=40):
    print("\n| Data | RMS error | Median width | Covered | In the worst shape |\n" + "|---" * 5 + "|")
    for layout in shifts.LAYOUTS:
        results = np.zeros((len(shifts.SHAPES), seed_count, 3))
        for (shape_index, shape), seed in itertools.product(enumerate(shifts.SHAPES), range(seed_count)):
            # These seeds are disjoint from those used to tune the defaults.
            *inputs, true_mean = shifts.make_problem(layout, shape, 10_000 + seed)
            result = pk.estimate(*inputs)
            is_covered = result.low <= true_mean <= result.high
            results[shape_index, seed] = result.value - true_mean, result.high - result.low, is_covered
        errors, widths, covered = results.transpose(2, 0, 1)
        cells = f"{np.sqrt((errors**2).mean()):.2f} | {np.median(widths):.2f}"
        print(f"| {layout} | {cells} | {covered.mean():.1%} | {covered.mean(1).min():.1%} |", flush=True)


def benchmark_lalonde():
    controls, trial = (
        dataset.load_pandas().data for dataset in (causaldata.cps_mixtape, causaldata.nsw_mixtape)
    )
    columns = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]
    inputs = controls[columns], controls.re78, trial[trial.treat == 1]
    results = []

    def record_result(result):
        results.append(result)
        return True

    first_seconds, _ = measure_call("LaLonde", lambda: pk.estimate(*inputs), record_result)
    print(f"\nLaLonde, in {format_duration(first_seconds)}: {results[0]}")


def compare_with_peers():
    """Compare `estimate` with CVXPY and `mercer` with SciPy, and time `sphere_complexity`."""
    rng = np.random.default_rng(0)
    kernel = pk.kernels.Laplace(3.0)
    x, target, y = rng.normal(size=(1000, 8)), rng.normal(0.5, size=(100, 8)), rng.normal(size=1000)

    def solve_with_cvxpy():
        points = np.vstack([x, target])
        weights = cp.Variable(len(x))
        cholesky_factor = linalg.cholesky(np.exp(-cdist(points, points) / 3))
        bias = cp.norm(cholesky_factor[:, : len(x)] @ weights - cholesky_factor[:, len(x) :].mean(1))
        half_width = bias + stats.norm.ppf(0.975) * cp.norm(weights)
        return cp.Problem(cp.Minimize(half_width), [cp.sum(weights) == 1]).solve(cp.SCS)

    def solve_with_pkjax():
        return pk.estimate(x, y, target, kernel=kernel, radius=1, noise=1).half_width

    expected_half_width = solve_with_pkjax()
    print_comparison(
        "",
        "`estimate`, n = 1,000",
        {"eager": solve_with_pkjax},
        {"CVXPY with SCS": solve_with_cvxpy},
        lambda value: abs(value / expected_half_width - 1) < 1e-3,
        2,
    )
    peers = {"SciPy `eigh`": lambda: linalg.eigh(np.exp(-cdist(x, x) / 3) / len(x), driver="evd")[0][-1]}
    mercer_calls = {"eager": lambda: pk.theory.mercer(kernel, pk.Measure(x)).eigenvalues[0]}
    max_eigenvalue = mercer_calls["eager"]()
    print_comparison(
        "",
        "`mercer`, n = 1,000",
        mercer_calls,
        peers,
        lambda value: abs(value / max_eigenvalue - 1) < 1e-9,
        2,
    )
    for dim in (2, 3, 10):
        durations = measure_call(
            "pkjax", lambda dim=dim: pk.theory.sphere_complexity(pk.kernels.Laplace(), dim, 1e-3), np.isfinite
        )
        print(f"`sphere_complexity`, d = {dim}, n = 1e6:", *map(format_duration, durations))
