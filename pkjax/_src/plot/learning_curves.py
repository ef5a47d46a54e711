"""The plot of an online run's returns and coverage."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pkjax._src.learning.online_run import OnlineRun
from pkjax._src.plot.charts import check_result_type, create_panels, draw_line, label_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The moving average of the returns spans this fraction of the episodes.
_WINDOW_FRACTION = 0.1


def learning_curve(run: OnlineRun, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Plot a run's returns and its coverage against the number of steps, in two panels.

    The first has each episode's return, their moving average, and the best policy's value in the fitted
    model. The episodes include exploring ones. The second has `run.history.responses`.

    Args:
        run: A result of `pk.learn_online` or `pk.explore_environment`.
        ax: The subplot to divide into panels. The default fills a new pyplot figure.
        **style: `Line2D` properties of the moving average and the coverage. The rest take their color.

    Returns:
        The axes that were divided. The panels are the last two entries of `ax.figure.axes`.

    Raises:
        ValueError: If `ax` is not a subplot.

    Example:
        >>> bandit = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 1, rewards=[[0.0, 1.0]])
        >>> ax = learning_curve(pk.learn_online(bandit, max_steps=30, key=jax.random.key(0)))
        >>> [panel.get_ylabel() for panel in ax.figure.axes[1:]]
        ['return', 'estimated worst response']
    """
    check_result_type(run, OnlineRun, "a result of pk.learn_online or pk.explore_environment")
    ax, (return_panel, coverage_panel) = create_panels(ax, 2, panel_width=4.6)
    history = run.history
    color = draw_line(coverage_panel, history.steps, history.responses, style)
    if episode_count := len(run.returns):
        window = max(int(_WINDOW_FRACTION * episode_count), 1)
        totals = np.append(0, run.returns.cumsum())
        means = (totals[window:] - totals[:-window]) / window
        label = f"mean of {window:,} episodes" if window > 1 else "episodes"
        draw_line(return_panel, run.episode_ends[window - 1 :], means, style, color=color, label=label)
        return_panel.plot(run.episode_ends, run.returns, ".", color=color, markersize=3, alpha=0.3)
    if np.isfinite(history.values).any():
        return_panel.plot(history.steps, history.values, "--", color=color, label="best policy, in the model")
    label_axes(return_panel, "steps", "return")
    label_axes(coverage_panel, "steps", "estimated worst response", ylim=(0, None))
    return ax
