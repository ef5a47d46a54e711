"""`pk.plot.dynamics` on a log whose predictions have a closed form."""

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import pkjax as pk

# The state alternates between 0 and 2. The held-out log has other rewards, and its last row is terminal.
MODEL = pk.fit_dynamics(pk.Transitions([0, 2] * 8, [0] * 16, [1, 3] * 8, [2, 0] * 8, [0] * 16))
HELD_OUT = pk.Transitions([0, 2, 0], [0] * 3, [1, 5, 1], [2, 0, 0], [0, 0, 1], steps=[0, 1, 2])


@pytest.mark.parametrize("function", [pk.plot.dynamics, pk.plot.draw])
def test_dynamics_plots_logged_against_predicted_in_given_style(function):
    ax = Figure().subplots()
    assert function(MODEL, HELD_OUT, ax=ax, c="#123456", ms=7) is ax
    change, reward, replay = ax.figure.axes[1:]
    assert_allclose(change.lines[0].get_xydata(), [[2, 2], [-2, -2]])
    assert_allclose(reward.lines[0].get_xydata(), [[1, 1], [1, 1], [3, 5]])
    assert_allclose(replay.lines[0].get_xydata(), [[1, 0], [2, 0]], atol=1e-9)
    assert reward.get_title() == "reward: 67% inside" and reward.lines[0].get_markersize() == 7
    assert_allclose(reward.collections[0].get_color()[0, :3], to_rgb("#123456"))


def test_draw_plots_replay_errors_of_check():
    check = MODEL.check(HELD_OUT)._replace(replay_errors=np.c_[[0.5, 2.0]])
    assert_allclose(pk.plot.draw(check, ax=Figure().subplots()).lines[0].get_xydata(), [[1, 0.5], [2, 2]])


def test_dynamics_rejects_unknown_column_and_missing_log():
    with pytest.raises(ValueError, match="columns must be"):
        pk.plot.dynamics(MODEL, HELD_OUT, columns=["age"])
    with pytest.raises(TypeError, match=r"pk\.Transitions"):
        pk.plot.draw(MODEL)
