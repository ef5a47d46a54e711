"""Plot measures, functions and policies over their domain."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from pkjax._src.core.pytree import Pytree
from pkjax._src.core.validation import as_float_array, as_points, as_step, as_vector, import_extra
from pkjax._src.domains import Box, Sphere
from pkjax._src.kernels.gram import Expansion
from pkjax._src.learning.query_design import compute_pair_weights
from pkjax._src.mdp.actor import Actor
from pkjax._src.mdp.finite_mdp import FiniteMDP, as_finite_mdp
from pkjax._src.measures import Measure, merge_duplicate_points
from pkjax._src.plot.charts import (
    Style,
    check_result_type,
    draw_line,
    get_or_create_axes,
    label_axes,
    merge_style,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable
    from matplotlib.figure import Figure

_MAX_PANELS = 12
_MAX_PANEL_COLUMNS = 4
_MAX_GRID_SIDE = 100
_LINE_POINT_COUNT = 400
_MESH_SIDE_COUNT = 100

Domain = FiniteMDP | Box | Sphere | Measure | ArrayLike


def create_figure(size: tuple[float, float] | None = None) -> Figure:
    """Return a figure of this size in inches, which pyplot does not manage."""
    return import_extra("matplotlib.figure", "plot").Figure(size, layout="constrained")


def _find_grid_cells(mdp: FiniteMDP) -> np.ndarray | None:
    """Return each state's row and column if its first two features are small non-negative integers."""
    cells = np.asarray(mdp.features)[:, :2]
    if cells.shape[1] < 2 or mdp.shape[1] > _MAX_PANELS:
        return None
    return cells.astype(int) if np.isin(cells, np.arange(_MAX_GRID_SIDE)).all() else None


def _build_heatmaps(mdp: FiniteMDP, values: Measure | ArrayLike) -> tuple[np.ndarray, bool]:
    """Return `(heatmaps, is_grid)`. Their shape is [A, rows, columns] for a grid, and otherwise [1, A, S]."""
    mdp = as_finite_mdp(mdp)
    if isinstance(values, Measure) and not np.array_equal(values.points, mdp.points):
        table = compute_pair_weights(values, mdp)
    else:
        table = as_float_array(values.weights if isinstance(values, Measure) else values, "values")
    if table.shape not in (mdp.shape, (len(mdp.points),)):
        raise ValueError(f"values must have one number for each pair, shape {mdp.shape}; got {table.shape}")
    table = table.reshape(mdp.shape)
    if (cells := _find_grid_cells(mdp)) is None:
        return table.T[None], False
    heatmaps = np.zeros((mdp.shape[1], *cells.max(0) + 1))
    np.add.at(heatmaps.transpose(1, 2, 0), tuple(cells.T), table)
    return heatmaps, True


def _get_colormap_defaults(values: np.ndarray) -> Style:
    """Return a diverging colormap centered on 0 if any value is negative, or else a sequential one."""
    limit = np.abs(values).max() or 1
    if values.min() < 0:
        return {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}
    return {"cmap": "Blues", "vmin": 0, "vmax": limit}


def _merge_image_style(heatmaps: np.ndarray, is_grid: bool, style: Style) -> Style:
    aspect = "equal" if is_grid else "auto"
    defaults = _get_colormap_defaults(heatmaps)
    return merge_style("AxesImage", style, aspect=aspect, interpolation="nearest", **defaults)


def pairs(
    mdp: FiniteMDP,
    values: Measure | ArrayLike,
    *,
    title: str = "",
    label: str = "weight",
    figure: Figure | None = None,
    **style: Any,
) -> Figure:
    """Plot one value for each state-action pair, as heatmaps.

    States on a grid get one heatmap for each action, in which states that share a cell are summed. Other
    states get one heatmap of states by actions.

    Args:
        mdp: The MDP.
        values: A `Measure` on `mdp.points`, or a table `[S, A]`.
        title: The figure's title.
        label: The colorbar's label.
        figure: The figure to draw on. The default is a new one that pyplot does not manage.
        **style: `Axes.imshow` keywords for every heatmap.

    Returns:
        The figure.

    Raises:
        ValueError: If `values` does not have one number for each pair.

    Example:
        >>> arms = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 1, rewards=[[0.0, 0.9]])
        >>> figure = pairs(arms, arms.rewards, label="reward", cmap="viridis")
    """
    heatmaps, is_grid = _build_heatmaps(mdp, values)
    panel_count, height, width = heatmaps.shape
    max_columns = 2 if width > 2 * height else 3 if panel_count in (5, 6, 9) else _MAX_PANEL_COLUMNS
    column_count = min(panel_count, max_columns)
    row_count = -(-panel_count // column_count)
    if figure is None:
        panel_inches = np.clip(9 / column_count * height / width, 1, 4) if is_grid else 3.0
        figure = create_figure((11, row_count * (panel_inches + 0.5) + 0.5))
    style = _merge_image_style(heatmaps, is_grid, style)
    if "norm" in style:
        # All panels share one colorbar, but matplotlib would scale the norm to a single panel.
        shared = import_extra("matplotlib.cm", "plot").ScalarMappable(style["norm"])
        shared.set_clim(style.pop("vmin", None), style.pop("vmax", None))
        shared.norm.autoscale_None(heatmaps.ravel())
        style["norm"] = shared.norm
    axes = figure.subplots(row_count, column_count, squeeze=False).ravel()
    for action, (ax, heatmap) in enumerate(zip(axes, heatmaps, strict=False)):
        image = ax.imshow(heatmap, **style)
        if is_grid:
            ax.set(xlabel="column", ylabel="row", title=f"action {action}")
        else:
            ax.set(xlabel="state", ylabel="action")
        ax.locator_params(integer=True)
    for ax in axes[panel_count:]:
        ax.set_visible(False)
    figure.colorbar(image, ax=axes, label=label, shrink=0.8)
    figure.suptitle(title, parse_math=False)
    return figure


def _add_colorbar(ax: Axes, mappable: ScalarMappable, label: str, xlabel: str, ylabel: str) -> Axes:
    ax.figure.colorbar(mappable, ax=ax, label=label)
    return label_axes(ax, xlabel, ylabel)


def _draw_pair_heatmap(ax: Axes, heatmaps: np.ndarray, is_grid: bool, label: str, style: Style) -> Axes:
    """Draw all `heatmaps` as one image, in which each cell of a grid has a stripe for each action."""
    _, row_count, column_count = heatmaps.shape
    extent = -0.5, column_count - 0.5, row_count - 0.5, -0.5
    pixels = heatmaps.transpose(1, 2, 0).reshape(row_count, -1)
    image = ax.imshow(pixels, **_merge_image_style(heatmaps, is_grid, {"extent": extent} | style))
    ax.locator_params(integer=True)
    if not is_grid:
        return _add_colorbar(ax, image, label, "state", "action")
    ax.hlines(np.arange(row_count - 1) + 0.5, *extent[:2], "grey", linewidth=1)
    ax.vlines(np.arange(column_count - 1) + 0.5, *extent[2:], "grey", linewidth=1)
    return _add_colorbar(ax, image, label, "column, with a stripe for each action", "row")


def design(result: Any, mdp: FiniteMDP | None = None, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Plot the weights of a measure.

    Args:
        result: A `Measure`, or a result for one eps that has a `design` or a `rho`.
        mdp: If given, the weights are a heatmap of its pairs. Otherwise they are the areas of markers at the
            first two columns, or the heights of vertical lines if there is one column.
        ax: The axes to draw on. The default is a new pyplot figure.
        **style: Keywords of `Axes.imshow`, `Axes.scatter` or `Axes.vlines`, respectively.

    Returns:
        The axes.

    Example:
        >>> ax = design(pk.Measure([[0, 0], [1, 2]], [3, 1]))
    """
    measure = getattr(result, "design", getattr(result, "rho", result))
    check_result_type(measure, Measure, "a Measure, or a result with one design, for one eps")
    ax = get_or_create_axes(ax)
    if mdp is not None:
        return _draw_pair_heatmap(ax, *_build_heatmaps(mdp, measure), "weight", style)
    measure = merge_duplicate_points(measure._replace(points=np.asarray(measure.points)[:, :2]))[0]
    if measure.points.shape[1] == 1:
        ax.vlines(measure.points[:, 0], 0, measure.weights, **merge_style("Collection", style))
        return label_axes(ax, "point", "weight")
    relative_weights = abs(measure.weights) / (abs(measure.weights).max() or 1)
    areas = relative_weights * min(200, 6000 / relative_weights.sum().clip(1))
    style = merge_style("Collection", style, s=areas, color="black", alpha=0.5, linewidth=0)
    ax.scatter(*measure.points.T, **style)
    return label_axes(ax, "column 0", "column 1")


def _draw_over_domain(
    ax: Axes, function: Callable[[np.ndarray], ArrayLike], domain: Domain, label: str, style: Style
) -> Axes:
    def evaluate_function(*columns: np.ndarray) -> np.ndarray:
        points = np.stack(columns, -1).reshape(-1, len(columns))
        values = as_vector(function(points), "the plotted function's output", len(points), "point")
        return values.reshape(columns[0].shape)

    def draw_curve(x: np.ndarray, values: np.ndarray, xlabel: str, **defaults: Any) -> Axes:
        draw_line(ax, x, values, style, **defaults)
        return label_axes(ax, xlabel, label)

    def draw_mesh(x: np.ndarray, y: np.ndarray, values: np.ndarray, xlabel: str, ylabel: str) -> Axes:
        mesh_style = merge_style("Collection", style, rasterized=True, **_get_colormap_defaults(values))
        return _add_colorbar(ax, ax.pcolormesh(x, y, values, **mesh_style), label, xlabel, ylabel)

    match domain:
        case FiniteMDP():
            heatmaps, is_grid = _build_heatmaps(domain, evaluate_function(*domain.points.T))
            return _draw_pair_heatmap(ax, heatmaps, is_grid, label, style)
        case Box(dim=1):
            x = np.linspace(domain.low[0], domain.high[0], _LINE_POINT_COUNT)
            return draw_curve(x, evaluate_function(x), "point")
        case Sphere(dim=2):
            angles = np.linspace(-np.pi, np.pi, _LINE_POINT_COUNT)
            return draw_curve(angles, evaluate_function(np.cos(angles), np.sin(angles)), "angle")
        case Box(dim=2):
            x, y = np.meshgrid(*np.linspace(domain.low, domain.high, _MESH_SIDE_COUNT).T)
            return draw_mesh(x, y, evaluate_function(x, y), "column 0", "column 1")
        case Sphere(dim=3):
            angles = np.linspace(-np.pi, np.pi, _MESH_SIDE_COUNT)
            x, y = np.meshgrid(angles, angles / 2)
            values = evaluate_function(np.cos(y) * np.cos(x), np.cos(y) * np.sin(x), np.sin(y))
            return draw_mesh(x, y, values, "longitude", "latitude")
        case Box() | Sphere():
            raise ValueError(
                f"domain has {domain.dim} columns, too many for a grid; pass domain.sample(key, 2000)"
            )
    points = as_points(getattr(domain, "points", domain), "domain")
    values = evaluate_function(*points.T)
    if points.shape[1] == 1:
        return draw_curve(points[:, 0], values, "point", marker=".", linestyle="none")
    style = merge_style("Collection", style, s=12)
    if "color" in style:
        # One color replaces the colormap, so there is no colorbar.
        ax.scatter(*points.T[:2], **style)
        return label_axes(ax, "column 0", "column 1")
    style = merge_style("Collection", style, c=values, **_get_colormap_defaults(values))
    return _add_colorbar(ax, ax.scatter(*points.T[:2], **style), label, "column 0", "column 1")


def _infer_domain(expansion: Expansion) -> Box | np.ndarray:
    """Return the bounding box of the expansion's points if it can be drawn as a grid, or else the points."""
    points = np.asarray(expansion.points.sum_parts())
    dim = points.shape[1]
    if dim <= 2 and np.ptp(points, axis=0).all() and not expansion.kernel.separating(dim).any():
        return Box(points.min(0), points.max(0))
    return points


def witness(result: Any, domain: Domain | None = None, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Plot a function over a domain.

    Args:
        result: A result for one eps that has a `witness`, a `Fit`, or any function of points `[n, d]`.
        domain: A `FiniteMDP`, a `Box` of up to two columns, a `Sphere` of up to three, or points, of which
            the first two columns are shown. The default is derived from the points of a kernel expansion.
        ax: The axes to draw on. The default is a new pyplot figure.
        **style: Keywords of `Axes.plot` for a one-dimensional domain. Otherwise, of `Axes.imshow` for an
            MDP, `Axes.pcolormesh` for a set, or `Axes.scatter` for points.

    Returns:
        The axes.

    Raises:
        TypeError: If `result` has no function, or `domain` is omitted and can't be derived.
        ValueError: If `domain` is a set with too many columns.

    Example:
        >>> ax = witness(lambda x: x[:, 0] ** 2, pk.Box(-1, 1), ls="--")
    """
    function = getattr(result, "witness", result)
    if not callable(function):
        raise TypeError(
            f"result must be a function of points, or have a witness, for one eps; "
            f"got {type(function).__name__}"
        )
    if domain is None:
        expansion: Any = getattr(function, "function", function)
        check_result_type(expansion, Expansion, "a domain for this function")
        domain = _infer_domain(expansion)
    label = "value" if function is result else "witness"
    return _draw_over_domain(get_or_create_axes(ax), function, domain, label, style)


def policy(
    result: Any, domain: Domain | None = None, *, step: int = 0, ax: Axes | None = None, **style: Any
) -> Axes:
    """Plot a policy's actions, or its action probabilities, at one step.

    For continuous actions it shows the first coordinate.

    Args:
        result: A policy, or a result that has a `policy`.
        domain: As for `witness`, but of observations. A table policy needs none.
        step: The step, from 0.
        ax: The axes to draw on. The default is a new pyplot figure.
        **style: As for `witness`. A table is drawn with `Axes.imshow`.

    Returns:
        The axes.

    Raises:
        ValueError: If `domain` is omitted and the policy is not a table.

    Example:
        >>> arms = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 1, rewards=[[0.0, 0.9]])
        >>> ax = policy(arms.optimal_policy())
    """
    source = getattr(result, "policy", result)
    ax = get_or_create_axes(ax)
    if isinstance(domain, FiniteMDP):
        probabilities = domain.tabulate_policy(source)[as_step(step, domain.horizon)]
        return _draw_pair_heatmap(ax, *_build_heatmaps(domain, probabilities), "probability", style)
    actor = Actor(source, None, np.random.default_rng(0))
    if domain is not None:
        # Without a key, the policies of pkjax return their most probable action.
        act = source.act if isinstance(source, Pytree) and hasattr(source, "act") else actor.sample_actions
        return _draw_over_domain(
            ax, lambda x: np.reshape(act(step, x), (len(x), -1))[:, 0], domain, "action", style
        )
    if actor.table is None:
        raise ValueError(
            "domain is required unless the policy is a table; pass a Box or an array of observations"
        )
    table = actor.table if actor.horizon is None else actor.table[as_step(step, actor.horizon)]
    return _draw_pair_heatmap(ax, np.asarray(table).T[None], False, "probability", style)
