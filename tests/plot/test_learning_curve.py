"""`pk.plot.learning_curve`."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from support.saved_results import FIXTURE_DIRECTORY

import pkjax as pk


@pytest.fixture(scope="module")
def run():
    return pk.load(FIXTURE_DIRECTORY / "version3-online.pkjax")._replace(returns=np.arange(30.0))


@pytest.mark.parametrize("function", [pk.plot.learning_curve, pk.plot.draw])
def test_learning_curve_plots_returns_values_and_responses_in_given_style(function, run):
    ax = Figure().subplots()
    assert function(run, ax=ax, c="#123456", lw=4) is ax
    (means, returns, values), (responses,) = (panel.lines for panel in ax.figure.axes[1:])
    assert_allclose(returns.get_xydata(), np.c_[1:31, 0:30])
    assert_allclose(means.get_xydata(), np.c_[3:31, 1:29])
    assert_allclose(values.get_xydata(), np.c_[run.history.steps, run.history.values])
    assert_allclose(responses.get_xydata(), np.c_[run.history.steps, run.history.responses])
    assert {line.get_color() for line in (means, returns, values, responses)} == {"#123456"}
    assert means.get_linewidth() == responses.get_linewidth() == 4


def test_learning_curve_plots_run_without_finished_episode(key):
    run = pk.explore_environment("CliffWalking-v1", max_steps=3, key=key, horizon=9, progress=False)
    ax = pk.plot.learning_curve(run, ax=Figure().subplots())
    assert [len(panel.lines) for panel in ax.figure.axes[1:]] == [0, 1]
