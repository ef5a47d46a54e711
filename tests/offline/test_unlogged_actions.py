"""`evaluate` for a policy whose actions are missing from the log."""

import numpy as np
import pytest

import pkjax as pk

pytestmark = pytest.mark.no_xla_optimizations


def test_evaluate_widens_interval_for_unlogged_action():
    rewards = np.arange(400) % 2 * 1.0
    transitions = pk.Transitions(
        0 * rewards, 0 * rewards, rewards, 0 * rewards, rewards >= 0, steps=0 * rewards
    )
    covered, half_covered = (pk.evaluate([policy], transitions, horizon=1) for policy in ([1, 0], [0.5, 0.5]))
    assert covered.unsupported_mass == 0 and covered.half_width < 0.06
    assert half_covered.unsupported_mass == 0.5
    assert half_covered.low <= 0.25 and half_covered.high >= 0.75
