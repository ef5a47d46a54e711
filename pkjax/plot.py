"""matplotlib plots of results.

Each function except `pairs` draws on `ax`, or on a new pyplot figure, and returns the axes. Other keywords
are matplotlib style properties, such as `color` or `lw`, and override the defaults of the main artist.
"""

from pkjax._src.plot.charts import blame, complexity, coverage, decay, errors, history, sensitivity, spectrum
from pkjax._src.plot.dispatch import bounds, draw, trials
from pkjax._src.plot.heatmaps import design, pairs, policy, witness
from pkjax._src.plot.learning_curves import learning_curve
from pkjax._src.plot.model_checks import dynamics

__all__ = [
    "blame",
    "bounds",
    "complexity",
    "coverage",
    "decay",
    "design",
    "draw",
    "dynamics",
    "errors",
    "history",
    "learning_curve",
    "pairs",
    "policy",
    "sensitivity",
    "spectrum",
    "trials",
    "witness",
]
