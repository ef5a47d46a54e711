"""Line, bar and scatter charts of results, and shared axes and style helpers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import UnionType
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from pkjax._src.core.validation import as_nonempty_list, as_points, import_extra
from pkjax._src.design.complexity import Complexity
from pkjax._src.measures import Measure, merge_duplicate_points
from pkjax._src.offline.coverage_result import Coverage, format_record
from pkjax._src.offline.estimate import Estimate
from pkjax._src.response.brackets import Bracket
from pkjax._src.search.worst_case import WorstCase
from pkjax._src.theory.eigenvalue_bounds import EigenvalueBounds
from pkjax._src.theory.family_complexity import FamilyComplexity
from pkjax._src.theory.rates import Decay, Errors
from pkjax._src.theory.spectra import Spectrum

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType

_LOG_LOG_SCALES = {"xscale": "log", "yscale": "log"}
_MAX_BARS = 15
_MAX_PANELS_PER_ROW = 4
_ARTIST_MODULES = {"Line2D": "lines", "Collection": "collections", "Patch": "patches", "AxesImage": "image"}
# The defaults that matplotlib would reject, or give precedence, together with each of these keywords.
_CONFLICTING_DEFAULTS = {"norm": ("vmin", "vmax"), "c": ("color", "facecolor")}

Style = dict[str, Any]
_BoundedResult = Bracket | FamilyComplexity | EigenvalueBounds


def merge_style(
    artist: Literal["Line2D", "Collection", "Patch", "AxesImage"], style: Style, **defaults: Any
) -> Style:
    """Return `defaults` overridden by the user's `style`, with aliases such as `lw` expanded."""
    artist_class = getattr(import_extra(f"matplotlib.{_ARTIST_MODULES[artist]}", "plot"), artist)
    style = import_extra("matplotlib.cbook", "plot").normalize_kwargs(style, artist_class)
    # matplotlib defines the alias `c` only for lines. For a scatter plot, an array `c` holds values to map.
    if isinstance(style.get("c"), str | tuple) and "color" not in style:
        style["color"] = style.pop("c")
    conflicts = {name for keyword in style for name in _CONFLICTING_DEFAULTS.get(keyword, ())}
    return {name: value for name, value in defaults.items() if name not in conflicts} | style


def draw_line(ax: Axes, x: ArrayLike, y: ArrayLike, style: Style, **defaults: Any) -> ColorType:
    """Draw a line in the user's `style`, and return its color."""
    return ax.plot(x, y, **merge_style("Line2D", style, **defaults))[0].get_color()


def _draw_band(ax: Axes, x: ArrayLike, lower: ArrayLike, upper: ArrayLike, color: ColorType) -> None:
    ax.fill_between(x, lower, upper, color=color, alpha=0.2, linewidth=0)


def get_or_create_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or the axes of a new pyplot figure if it is None."""
    if ax is None:
        return import_extra("matplotlib.pyplot", "plot").subplots(figsize=(6, 3.8), layout="constrained")[1]
    if not hasattr(ax, "plot"):
        raise TypeError(f"ax must be one matplotlib Axes; got {type(ax).__name__}")
    return ax


def create_panels(ax: Axes | None, panel_count: int, panel_width: float = 3.2) -> tuple[Axes, list[Axes]]:
    """Return `ax`, hidden, and the panels that divide its area."""
    row_count = math.ceil(panel_count / _MAX_PANELS_PER_ROW)
    column_count = math.ceil(panel_count / row_count)
    if ax is None:
        size = panel_width * column_count, 2.9 * row_count
        ax = import_extra("matplotlib.pyplot", "plot").subplots(figsize=size, layout="constrained")[1]
    if (area := (ax := get_or_create_axes(ax)).get_subplotspec()) is None:
        raise ValueError("ax must be a subplot, as from Figure.subplots, so that it can be divided")
    ax.set_axis_off()
    grid = area.subgridspec(row_count, column_count)
    return ax, [ax.figure.add_subplot(grid[index]) for index in range(panel_count)]


def label_axes(ax: Axes, xlabel: str, ylabel: str, **properties: Any) -> Axes:
    """Set the axis labels and other `properties`, and add a legend if any artist has a label."""
    ax.set(xlabel=xlabel, ylabel=ylabel, **properties)
    if ax.get_legend_handles_labels()[1]:
        # matplotlib would parse a label with two dollar signs as mathtext.
        for text in ax.legend(fontsize="small").get_texts():
            text.set_parse_math(False)
    return ax


def check_result_type(value: object, expected_type: type | UnionType, description: str) -> None:
    if not isinstance(value, expected_type):
        raise TypeError(f"this plot needs {description}; got {type(value).__name__}")


def _tabulate_bounds(result: _BoundedResult) -> np.ndarray:
    """Return the rows n, lower and upper, with one column for each eps."""
    check_result_type(result, _BoundedResult, "results with lower and upper")
    n = np.asarray(result.eps, float) ** -2 if isinstance(result, Bracket) else result.n
    return np.array([n, result.lower, result.upper]).reshape(3, -1)


def complexity(
    result: _BoundedResult | Sequence[_BoundedResult],
    *,
    ax: Axes | None = None,
    label: str | None = None,
    **style: Any,
) -> Axes:
    """Plot lower and upper bounds against `n = 1 / eps^2`, as a band.

    Args:
        result: A sweep over eps, or a list of results with `lower` and `upper`.
        ax: The axes to draw on. The default is a new pyplot figure.
        label: The legend entry.
        **style: `Line2D` properties of the two bounds. The band takes their color.

    Returns:
        The axes.

    Example:
        >>> rho, nu = pk.Measure([0]), pk.Measure([0, 1, 2])
        >>> ax = complexity(pk.response(rho, nu, kernel=pk.kernels.Delta(), eps=[0.1, 0.2]), color="black")
    """
    results: list[Any] = as_nonempty_list(result, "result") if isinstance(result, list | tuple) else [result]
    table = np.hstack(list(map(_tabulate_bounds, results)))
    n, lower, upper = table[:, table[0].argsort()]
    ax = get_or_create_axes(ax)
    color = draw_line(ax, n, upper, style, marker="v", linestyle="-", markersize=4, label=label)
    draw_line(ax, n, lower, style, marker="^", linestyle="-", markersize=4, color=color)
    _draw_band(ax, n, lower, upper, color)
    ylabel = "Delta" if isinstance(results[0], Complexity | FamilyComplexity) else "response"
    return label_axes(ax, "samples n", ylabel, **_LOG_LOG_SCALES)


def spectrum(result: Spectrum, *, ax: Axes | None = None, label: str | None = None, **style: Any) -> Axes:
    """Plot eigenvalues against their rank.

    Args:
        result: A result of `pk.theory.mercer`.
        ax: The axes to draw on. The default is a new pyplot figure.
        label: The legend entry.
        **style: `Line2D` properties of the curve.

    Returns:
        The axes.

    Example:
        >>> ax = spectrum(pk.theory.mercer(pk.kernels.Laplace(), pk.Measure([0, 1, 2])))
    """
    check_result_type(result, Spectrum, "a result of pk.theory.mercer")
    ax = get_or_create_axes(ax)
    order = np.argsort(-result.eigenvalues)
    eigenvalues, ranks = result.eigenvalues[order], result.multiplicities[order].cumsum()
    is_resolved = (eigenvalues > 0) & (ranks <= result.count_resolved_eigenvalues())
    x, y = np.append(1, ranks[is_resolved]), np.append(eigenvalues[:1], eigenvalues[is_resolved])
    draw_line(ax, x, y, style, drawstyle="steps-pre", label=label)
    return label_axes(ax, "rank", "eigenvalue", **_LOG_LOG_SCALES)


def history(result: WorstCase, *, ax: Axes | None = None, label: str | None = None, **style: Any) -> Axes:
    """Plot the largest response found at each iteration of a search, and the final bounds.

    Args:
        result: A result of `pk.worst_case`, for one eps.
        ax: The axes to draw on. The default is a new pyplot figure.
        label: The legend entry.
        **style: `Line2D` properties of the curve. The bounds take its color.

    Returns:
        The axes.

    Raises:
        ValueError: If `result` is a sweep over eps.

    Example:
        >>> arms, nu = pk.families.Points([0, 1]), pk.Measure([0, 1], [3, 1])
        >>> ax = history(pk.worst_case(arms, nu, kernel=pk.kernels.Delta(), eps=0.1, key=jax.random.key(0)))
    """
    check_result_type(result, WorstCase, "a result of pk.worst_case")
    if np.ndim(result.lower):
        raise ValueError("result must be for one eps; index a sweep, as in result[0]")
    ax = get_or_create_axes(ax)
    values = np.asarray(result.history)
    iterations = np.arange(len(values)) + 1
    marker = "o" if len(values) < 20 else "None"
    color = draw_line(ax, iterations, values, style, marker=marker, linestyle="-", label=label or "search")
    ax.axhline(float(result.lower), color=color, linestyle="--", label="lower bound")
    ax.axhline(float(result.upper), color=color, linestyle=":", label="upper bound")
    ax.locator_params("x", integer=True)
    return label_axes(ax, "generation or gradient step", "worst response found")


def errors(result: Errors, *, ax: Axes | None = None, label: str | None = None, **style: Any) -> Axes:
    """Plot regret or regression error against the sample count, with the paper's rate scaled to bound it.

    Args:
        result: A result of `pk.theory.regrets` or `pk.theory.regression_errors`.
        ax: The axes to draw on. The default is a new pyplot figure.
        label: The legend entry.
        **style: `Line2D` properties of the mean error. The band and the bounds take its color.

    Returns:
        The axes.

    Example:
        >>> arms, key = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 1, rewards=[[0.0, 0.9]]), jax.random.key(0)
        >>> ax = errors(pk.theory.regrets(arms, kernel=pk.kernels.Delta(), n=[20], key=key, trials=2))
    """
    check_result_type(result, Errors, "a result of pk.theory.regrets or regression_errors")
    ax = get_or_create_axes(ax)
    samples = result.samples
    means = result.errors.mean(1)
    color = draw_line(ax, samples, means, style, marker="o", linestyle="-", label=label or "measured mean")
    lower, upper = np.quantile(result.errors, [1 - result.level, result.level], axis=1)
    _draw_band(ax, samples, lower, upper, color)
    constant = result.constants.max()
    ax.plot(samples, constant * result.rate, "--", color=color, label=f"{result.source}, C = {constant:.2g}")
    if result.bounds is not None:
        ax.plot(samples, result.bounds.mean(1), ":", color=color, label="Remark 3's bound")
    ylabel = "L2 error" if result.source == "Lemma 1" else "regret"
    label_axes(ax, "samples for each step", ylabel, xscale="log", yscale="log" if means.all() else "linear")
    if means.all():
        # A trial with an error near 0 would extend the logarithmic axis by many decades.
        ax.set_ylim(bottom=max(ax.get_ylim()[0], means.min() / 3))
    return ax


def decay(result: Decay, *, ax: Axes | None = None, label: str | None = None, **style: Any) -> Axes:
    """Plot values against n, with the fitted power law.

    Args:
        result: A result of `pk.theory.decay_rate`.
        ax: The axes to draw on. The default is a new pyplot figure.
        label: The legend entry, to which the slope is appended.
        **style: `Line2D` properties of the fitted line and of the markers, which are never joined.

    Returns:
        The axes.

    Example:
        >>> ax = decay(pk.theory.decay_rate([1, 100, 10_000], [1, 0.1, 0.01]))
    """
    check_result_type(result, Decay, "a result of pk.theory.decay_rate")
    ax = get_or_create_axes(ax)
    slope = f"slope {result.slope:.4f} ± {result.high - result.slope:.4f}"
    style = merge_style("Line2D", style)
    marker_style = style | {"linestyle": "none", "label": f"{label}: {slope}" if label else slope}
    color = draw_line(ax, result.n, result.values, marker_style, marker="o")
    n = np.sort(result.n)
    draw_line(ax, n, result(n), style | {"marker": "None"}, color=color)
    return label_axes(ax, "samples n", ax.get_ylabel() or "value", **_LOG_LOG_SCALES)


def coverage(
    result: Coverage, *, queries: ArrayLike | None = None, ax: Axes | None = None, **style: Any
) -> Axes:
    """Plot a log's observations, and the states that contribute most to its worst response.

    With more than two features, the axes are the log's first two principal components.

    Args:
        result: A result of `pk.coverage`.
        queries: Points from `result.next_samples`, to plot as well.
        ax: The axes to draw on. The default is a new pyplot figure.
        **style: `Axes.scatter` keywords for the contributing states.

    Returns:
        The axes.

    Example:
        >>> log = pk.Transitions([0] * 100, [0] * 96 + [1] * 4, [0] * 100, [0] * 100, [True] * 100)
        >>> ax = coverage(pk.coverage(log, horizon=1))
    """
    check_result_type(result, Coverage, "a result of pk.coverage")
    ax = get_or_create_axes(ax)
    dim = result.states.shape[1]
    nu = result._problem.nu
    log = merge_duplicate_points(Measure(nu.points[nu.weights > 0, :dim], nu.weights[nu.weights > 0]))[0]
    if dim > 2:
        center = log.points.mean(0)
        scale = np.where(np.ptp(log.points, axis=0) > 0, log.points.std(0), 1)
        standardized = (log.points - center) / scale
        projection = np.linalg.eigh(standardized.T @ standardized)[1][:, :-3:-1] / scale[:, None]
        axis_labels = "component 0", "component 1"
    else:
        center = np.zeros(dim)
        projection = np.eye(dim, 2)
        axis_labels = "feature 0", "feature 1" if dim > 1 else ""

    def draw_points(points: ArrayLike, weights: ArrayLike, style: Style, **defaults: Any) -> None:
        relative_weights = np.asarray(weights) / np.max(weights, initial=1e-300)
        areas = 3 + relative_weights * min(300, 4000 / relative_weights.sum().clip(1))
        x, y = ((np.asarray(points) - center) @ projection).T
        ax.scatter(x, y, **merge_style("Collection", style, s=areas, **defaults))

    draw_points(log.points, log.weights, {}, color="grey", alpha=0.4, linewidth=0, label="the log")
    draw_points(result.states, result.shares, style, color="C3", facecolor="none", label="responsible")
    if queries is not None:
        merged = merge_duplicate_points(Measure(as_points(queries, "queries")[:, :dim]))[0]
        draw_points(
            merged.points, merged.weights, {}, color="C0", marker="+", linewidth=0.8, label="next samples"
        )
    subject = "The worst policy" if result.actions is None else "The policy"
    return label_axes(ax, *axis_labels, title=f"{subject} at step {result.step} ({result.source})")


def blame(result: Coverage, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Plot the 15 largest contributions of states, or of a given policy's pairs, to a log's worst response.

    Args:
        result: A result of `pk.coverage`.
        ax: The axes to draw on. The default is a new pyplot figure.
        **style: `Axes.barh` keywords for the bars.

    Returns:
        The axes.

    Example:
        >>> log = pk.Transitions([0] * 100, [0] * 96 + [1] * 4, [0] * 100, [0] * 100, [True] * 100)
        >>> ax = blame(pk.coverage(log, horizon=1))
    """
    check_result_type(result, Coverage, "a result of pk.coverage")
    ax = get_or_create_axes(ax)
    shares, records = result.shares[:_MAX_BARS], result.list_records(_MAX_BARS)

    def format_values(values: np.ndarray) -> str:
        return ", ".join(f"{x:.0f}" if x % 1 == 0 else f"{x:.2g}" for x in np.ravel(values)[:4])

    def format_label(row: int) -> str:
        # The indices of a model that was estimated from the log are not the environment's.
        is_estimated = result.actions is not None and result.source == "log alone"
        label = format_values(
            (result.states if result.indices is None or is_estimated else result.indices)[row]
        )
        if result.column_names or result.action_names:
            # matplotlib would parse a label with two dollar signs as mathtext.
            label = format_record(records[row]).replace("$", r"\$")
        elif result.actions is not None:
            label += f"; action {format_values(result.actions[row])}"
        return (
            label
            if result.indices is None or result.visits is None
            else f"{label} ({result.visits[row]:,} rows)"
        )

    rows = range(len(shares))
    ax.barh(rows, shares, **merge_style("Patch", style, color="C3", tick_label=list(map(format_label, rows))))
    return label_axes(ax, "share of the response", "state", ylim=(max(len(shares), 4) - 0.5, -0.5))


def format_estimate_label(result: Estimate) -> str:
    return f"estimate, with its {result.level:.0%} interval"


def sensitivity(
    result: Estimate,
    radii: ArrayLike | None = None,
    *,
    ax: Axes | None = None,
    label: str | None = None,
    **style: Any,
) -> Axes:
    """Plot an estimate and its interval against the radius, with a marker at the radius that it used.

    Args:
        result: A result of `pk.estimate` or `pk.evaluate`.
        radii: The radii, shape `[k]`, as for `result.sensitivity`.
        ax: The axes to draw on. The default is a new pyplot figure.
        label: The legend entry.
        **style: `Line2D` properties of the curve. The band and the marker take its color.

    Returns:
        The axes.

    Example:
        >>> result = pk.estimate([0, 0, 1], [1, 3, 9], [0], kernel=pk.kernels.Delta(), radius=100, noise=1)
        >>> ax = sensitivity(result, radii=[1, 10, 100])
    """
    check_result_type(result, Estimate, "a result of pk.estimate or pk.evaluate")
    curve = result.sensitivity(radii)
    ax = get_or_create_axes(ax)
    color = draw_line(ax, curve.radius, curve.value, style, label=label)
    _draw_band(ax, curve.radius, curve.low, curve.high, color)
    if result.radius and np.isfinite(result.half_width):
        errors = [[result.value - result.low], [result.high - result.value]]
        ax.errorbar(result.radius, result.value, errors, fmt="o", color=color)
    xscale = "log" if curve.radius.all() else "linear"
    return label_axes(ax, "radius", format_estimate_label(result), xscale=xscale)
