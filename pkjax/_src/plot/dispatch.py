"""Select and draw the default plot for each result type."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from pkjax._src.design.complexity import Baseline, Complexity
from pkjax._src.dynamics.base import Dynamics, DynamicsCheck
from pkjax._src.learning.learned import Learned
from pkjax._src.learning.online_run import OnlineRun
from pkjax._src.learning.regret_bounds import RegretBound
from pkjax._src.logs.transitions import Transitions, validate_log
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.measures import Measure
from pkjax._src.offline.coverage_result import Coverage
from pkjax._src.offline.estimate import Estimate
from pkjax._src.plot import charts, heatmaps, learning_curves, model_checks
from pkjax._src.plot.charts import check_result_type, get_or_create_axes, label_axes, merge_style
from pkjax._src.response.brackets import Bracket
from pkjax._src.search.worst_case import WorstCase
from pkjax._src.theory.assumptions import BellmanCheck, Concentrability
from pkjax._src.theory.eigenvalue_bounds import EigenvalueBounds
from pkjax._src.theory.family_complexity import FamilyComplexity, SamplerResponse
from pkjax._src.theory.lower_bounds import HardPair, Trials
from pkjax._src.theory.rates import Decay, Errors, RegretLink
from pkjax._src.theory.sample_complexity import Budget
from pkjax._src.theory.spectra import Spectrum

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _get_named_bounds(result: Any) -> dict[str, ArrayLike]:
    """Return a pair (lower, upper) for each quantity that `result` bounds."""
    match result:
        case FamilyComplexity():
            members = {f"member {i}, known": member for i, member in enumerate(result.members)}
            parts: dict[str, Any] = members | {"unknown member": result, "one fixed design": result.fixed}
            return {name: (part.lower, part.upper) for name, part in parts.items()}
        case BellmanCheck():
            return {"expansion": result.expansion, "reward's norm": result.reward_norm}
        case RegretLink():
            return {"regret": (result.regret, result.regret), "Remark 3's bound": (0, float(result.bound))}
        case Budget():
            return {"samples": (result.least, result.enough)}
        case RegretBound():
            return {"regret": (0, float(result.value)), "with no data": (0, float(result.trivial))}
    bounded_types = Bracket | Baseline | Coverage | Concentrability | SamplerResponse | EigenvalueBounds
    check_result_type(result, bounded_types, "a pkjax result")
    if np.ndim(result.lower):
        raise ValueError("result must be for one eps; index a sweep, or draw it with pk.plot.complexity")
    return {type(result).__name__: (result.lower, result.upper)}


def bounds(result: Any, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Plot lower and upper bounds as horizontal bars.

    Args:
        result: A result with bounds, for one eps, or a dict that maps labels to such results.
        ax: The axes to draw on. The default is a new pyplot figure.
        **style: `Axes.barh` keywords for the lower bounds. The bars that extend them to the upper bounds have
            the same style, at 0.3 times the opacity.

    Returns:
        The axes.

    Raises:
        ValueError: If a result is a sweep over eps.

    Example:
        >>> result = pk.response(pk.Measure([0]), pk.Measure([0, 1, 2]), kernel=pk.kernels.Delta(), eps=0.1)
        >>> ax = bounds({"three arms": result})
    """
    if isinstance(result, dict):
        intervals: dict[str, ArrayLike] = {}
        for name, item in result.items():
            parts = _get_named_bounds(item)
            intervals |= {name if len(parts) == 1 else f"{name}: {part}": parts[part] for part in parts}
    else:
        intervals = _get_named_bounds(result)
    ax = get_or_create_axes(ax)
    table = np.array(list(intervals.values()), float)
    x_max = 1.4 * table[np.isfinite(table)].max(initial=0) or 1
    lower, upper = table.clip(0, x_max).T
    rows = np.arange(len(table))
    style = merge_style("Patch", style, height=0.6, color="C0", label="at least")
    ax.barh(rows, lower, **style)
    alpha = 0.3 if style.get("alpha") is None else 0.3 * style["alpha"]
    style.update(left=lower, alpha=alpha, label="at most")
    ax.barh(rows, upper - lower, **style)
    for row in rows[np.isinf(table[:, 1])]:
        ax.annotate("unbounded ", (x_max, row), ha="right", va="center")
    ax.set_yticks(rows, list(map(str, intervals)), parse_math=False)
    return label_axes(ax, "bounds", "", xlim=(0, x_max), ylim=(len(table) - 0.5, -0.5))


def trials(result: Trials, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Plot histograms of an estimator's errors on a hard pair, and the range that counts as success.

    Args:
        result: A result of `HardPair.test`.
        ax: The axes to draw on. The default is a new pyplot figure.
        **style: `Axes.hist` keywords for both histograms.

    Returns:
        The axes.

    Example:
        >>> arms = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 1, rewards=[[0.0, 0.9]])
        >>> plan, key = pk.Measure(arms.points), jax.random.key(0)
        >>> pair = pk.theory.hard_pair(arms, plan, kernel=pk.kernels.Delta(), n=100, key=key)
        >>> ax = trials(pair.test(lambda log, key: 0.0, key=key, trials=5))
    """
    check_result_type(result, Trials, "a result of HardPair.test")
    ax = get_or_create_axes(ax)
    bin_edges = np.histogram_bin_edges(result.errors, style.pop("bins", 30))
    for errors, failure_rate, name in zip(
        result.errors, result.failures, ("null", "alternative"), strict=True
    ):
        label = f"{name}: fails {failure_rate:.0%}"
        ax.hist(errors, **merge_style("Patch", style, bins=bin_edges, alpha=0.5, label=label))
    ax.axvspan(-result.threshold, result.threshold, color="grey", alpha=0.25, label="success", zorder=0)
    return label_axes(ax, "error in the optimal return", "trials")


def _draw_interval(result: Estimate, *, ax: Axes | None, **style: Any) -> Axes:
    ax = get_or_create_axes(ax)
    style = merge_style("Line2D", style, fmt="o", capsize=5)
    errors = [[result.value - result.low], [result.high - result.value]]
    ax.errorbar(result.value, [result.method], xerr=errors, **style)
    return label_axes(ax, charts.format_estimate_label(result), "")


def draw(
    result: Any, domain: heatmaps.Domain | Transitions | None = None, *, ax: Axes | None = None, **style: Any
) -> Axes:
    """Draw the default plot for any result.

    Args:
        result: A pkjax result, a list of results, a `Measure`, a policy or a function of points.
        domain: A `FiniteMDP`, a set or points, as `witness` takes. For a dynamics model, a held-out log.
        ax: The axes to draw on. The default is a new pyplot figure.
        **style: Passed to the function of `pk.plot` that draws this type of result.

    Returns:
        The axes.

    Raises:
        TypeError: If there is no plot for the type of `result`.

    Example:
        >>> ax = draw(pk.response(pk.Measure([0]), pk.Measure([0, 1, 2]), kernel=pk.kernels.Delta(), eps=0.1))
    """
    options: dict[str, Any] = {"ax": ax, **style}
    if isinstance(result, Dynamics) or isinstance(domain, Transitions):
        return model_checks.dynamics(result, validate_log(domain), **options)
    match result:
        case DynamicsCheck():
            return model_checks.draw_replay_errors(result, **options)
        case Bracket() | EigenvalueBounds() if np.ndim(result.lower):
            return charts.complexity(result, **options)
        case list():
            return charts.complexity(result, **options)
        case Measure() | Complexity():
            return heatmaps.design(result, domain if isinstance(domain, FiniteMDP) else None, **options)
        case WorstCase() if domain is None:
            return charts.history(result, **options)
        case HardPair():
            rewards = result.alternative.get_rewards()[result.step].ravel()
            return heatmaps.witness(lambda _: rewards, result.null, **options)
        case Spectrum():
            return charts.spectrum(result, **options)
        case Errors():
            return charts.errors(result, **options)
        case Decay():
            return charts.decay(result, **options)
        case Coverage() if domain is None:
            return charts.coverage(result, **options)
        case Estimate() if result._interval_model is not None:
            return charts.sensitivity(result, **options)
        case Estimate():
            return _draw_interval(result, **options)
        case OnlineRun() if domain is None:
            return learning_curves.learning_curve(result, **options)
        case OnlineRun():
            return heatmaps.policy(result.policy, domain, **options)
        case Trials():
            return trials(result, **options)
    if isinstance(result, Learned) or hasattr(result, "act"):
        return heatmaps.policy(result, domain, **options)
    if callable(result) or hasattr(result, "witness"):
        return heatmaps.witness(result, domain, **options)
    return bounds(result, **options)
