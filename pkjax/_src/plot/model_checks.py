"""Plots of a dynamics model's errors on held-out episodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

from pkjax._src.dynamics.base import Dynamics, DynamicsCheck
from pkjax._src.dynamics.training_rows import build_training_rows
from pkjax._src.logs.transitions import Transitions
from pkjax._src.plot.charts import (
    Style,
    check_result_type,
    create_panels,
    draw_line,
    get_or_create_axes,
    label_axes,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_POINTS = 400
_MAX_DEFAULT_COLUMNS = 10


def _get_column_names(check: DynamicsCheck) -> list[str]:
    return list(check.column_names or (f"feature {index}" for index in range(len(check.errors) - 1)))


def _select_columns(check: DynamicsCheck, columns: Sequence[int | str] | None) -> list[int]:
    """The default is the columns with the largest errors relative to the baseline's, in their own order."""
    names = _get_column_names(check)
    if columns is None:
        ratios = check.errors / np.where(check.baseline_errors > 0, check.baseline_errors, np.inf)
        return sorted(np.argsort(-ratios[:-1], kind="stable")[:_MAX_DEFAULT_COLUMNS].tolist())
    index_by_column = {column: index for index, name in enumerate(names) for column in (index, name)}
    if isinstance(columns, str) or not all(column in index_by_column for column in columns):
        raise ValueError(f"columns must be a list of indices or names of {names}; got {columns!r}")
    return [index_by_column[column] for column in columns]


def draw_replay_errors(
    check: DynamicsCheck,
    scales: ArrayLike | None = None,
    *,
    columns: Sequence[int | str] | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw each column's replay error against the step, in units of its standard deviation in `scales`."""
    ax = get_or_create_axes(ax)
    errors = check.replay_errors if scales is None else check.replay_errors / scales
    steps, names = np.arange(len(errors)) + 1, _get_column_names(check)
    for index in _select_columns(check, columns):
        draw_line(ax, steps, errors[:, index], style, marker=".", label=names[index])
    ax.locator_params("x", integer=True)
    ylabel = "RMS error" if scales is None else "RMS error / standard deviation"
    return label_axes(ax, "steps replayed", ylabel, ylim=(0, None))


def _draw_predictions(
    ax: Axes, logged: np.ndarray, predicted: np.ndarray, std: np.ndarray, style: Style
) -> None:
    rows = np.linspace(0, len(logged) - 1, min(len(logged), _MAX_POINTS)).astype(int)
    logged, predicted, margins = logged[rows], predicted[rows], scipy.stats.norm.ppf(0.975) * std[rows]
    color = draw_line(ax, predicted, logged, style, marker=".", markersize=3, linestyle="none")
    ax.vlines(predicted, predicted - margins, predicted + margins, color=color, alpha=0.1, zorder=1)
    center = predicted[0] if len(rows) else 0
    ax.axline((center, center), slope=1, color="grey", linewidth=0.8)


def dynamics(
    model: Dynamics,
    log: Transitions,
    *,
    columns: Sequence[int | str] | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Plot logged changes and rewards against a model's predictions, and the errors of replayed episodes.

    Each observation column and the reward get a panel with up to 400 rows and their 95% predictive intervals.
    Its title has the fraction of all rows inside them. The last panel has `model.check(log).replay_errors`.

    Args:
        model: A result of `pk.fit_dynamics`.
        log: Transitions that the model was not fitted to, with the same columns.
        columns: The observation columns, by index or name. The default is all, or the 10 predicted worst.
        ax: The subplot to divide into panels. The default fills a new pyplot figure.
        **style: `Line2D` properties of the points. The intervals take their color.

    Returns:
        The axes that were divided. The panels are the last entries of `ax.figure.axes`.

    Raises:
        ValueError: If `log` or `columns` does not match the model, or `ax` is not a subplot.

    Example:
        >>> log = pk.Transitions([0, 1] * 8, [0] * 16, [1, 3] * 8, [1, 0] * 8, [0] * 16)
        >>> ax = dynamics(pk.fit_dynamics(log[:8]), log[8:])
        >>> [panel.get_title() for panel in ax.figure.axes[1:]]
        ['feature 0: 100% inside', 'reward: 100% inside', 'logged actions, replayed']
    """
    check_result_type(model, Dynamics, "a result of pk.fit_dynamics")
    check = model.check(log)
    rows = build_training_rows(log)
    prediction = model.predict(rows.observations, rows.actions, rows.steps)
    logged = np.c_[rows.next_observations - rows.observations, rows.rewards]
    predicted = np.c_[prediction.next_observations - rows.observations, prediction.rewards]
    std = np.c_[prediction.next_observations_std, prediction.rewards_std]
    names, indices = [*_get_column_names(check), "reward"], [*_select_columns(check, columns), -1]
    ax, panels = create_panels(ax, len(indices) + 1)
    for panel, index in zip(panels, indices, strict=False):
        is_known = rows.has_next_observation | (index == -1)
        _draw_predictions(
            panel, logged[is_known, index], predicted[is_known, index], std[is_known, index], style
        )
        quantity = "reward" if index == -1 else "change"
        label_axes(panel, f"predicted {quantity}", f"logged {quantity}")
        title = f"{names[index]}: {check.coverage[index]:.0%} inside"
        panel.set_title(title, fontsize="medium", parse_math=False)
    scales = np.where(np.ptp(rows.observations, axis=0) > 0, rows.observations.std(0), 1)
    draw_replay_errors(check, scales, columns=columns, ax=panels[-1])
    panels[-1].set_title("logged actions, replayed", fontsize="medium")
    return ax
