"""`find_step_boundaries`: power, false positives and invariance."""

import numpy as np
import pytest

from pkjax._src.logs.step_dependence import find_step_boundaries

STEPS = np.arange(1000) % 10
GROUPS = np.random.default_rng(0).integers(8, size=1000)
NOISE = np.random.default_rng(1).normal(size=1000)


@pytest.mark.parametrize(
    "effect, expected",
    [
        (0 * STEPS, []),
        (STEPS == 9, [9]),
        (STEPS == 4, [4, 5]),
        (STEPS, list(range(1, 10))),
        ((STEPS >= 3) * (-1) ** GROUPS, [3]),
    ],
)
def test_find_step_boundaries_locates_changes(effect, expected):
    targets = np.c_[NOISE[::-1], 5 * GROUPS + effect + 0.3 * NOISE, 0 * NOISE]
    assert find_step_boundaries(GROUPS, STEPS, targets).tolist() == expected


@pytest.mark.parametrize("group_count", [1, 500])
def test_find_step_boundaries_has_few_false_positives(group_count):
    rng = np.random.default_rng(2)
    detection_count = 0
    for _ in range(70):
        groups, steps = rng.integers(group_count, size=1000), rng.geometric(0.1, 1000)
        for targets in (rng.normal(size=1000), rng.random(1000) < 0.005, rng.standard_cauchy(1000)):
            detection_count += len(find_step_boundaries(groups, steps, targets[:, None])) > 0
    assert detection_count <= 4


def test_find_step_boundaries_is_invariant_to_row_order_and_units():
    targets, order = (NOISE + 0.1 * STEPS)[:, None], np.argsort(NOISE)
    expected = find_step_boundaries(GROUPS, STEPS, targets).tolist()
    assert (
        expected
        == find_step_boundaries(GROUPS[order], STEPS[order], 1e-9 * targets[order] + 1).tolist()
        != []
    )
