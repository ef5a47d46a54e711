"""Measured errors and regrets against the rates of the paper, and `decay_rate`."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support.mdps import make_branching_mdps, make_three_state_mdp

import pkjax as pk
from pkjax import kernels as K
from pkjax import theory

pytestmark = pytest.mark.no_xla_optimizations
DELTA = K.Delta()


def test_regression_errors_on_arms_are_chi_distributed(key):
    errors = theory.regression_errors(
        lambda x: 0 * x, pk.Measure(range(4)), kernel=DELTA, n=[20, 60, 180], key=key, trials=150
    )
    assert_allclose(errors.errors.mean(1), stats.chi.mean(4) / errors.n, rtol=0.1)
    assert_allclose(errors.rate, np.sqrt((1 + np.log(10 * errors.n)) / errors.n))
    fitted = theory.decay_rate(errors, level=0.999)
    assert fitted.low < -1 < fitted.high


@pytest.mark.parametrize("family, horizon_exponent", [(None, 1), (make_branching_mdps(), 3)])
@pytest.mark.long
def test_regrets_decrease_and_report_theoretical_rate(family, horizon_exponent, key):
    errors = theory.regrets(
        make_branching_mdps()[0], kernel=DELTA, n=[4, 40], key=key, family=family, trials=8
    )
    assert errors.errors[0].mean() > 0.1 and not errors.errors[1].any()
    assert_allclose(
        errors.rate[1], 3**horizon_exponent * (4 / 40) ** 0.5 * (1 + np.log(1200)) ** 0.5, rtol=0.02
    )
    assert family or (errors.errors <= errors.bounds).all()


def test_decay_rate_interval_covers_at_level_and_spans_bracket(key):
    n = np.geomspace(10, 1e4, 6)
    rng = np.random.default_rng(0)
    fits = [
        theory.decay_rate(n, 3 * n**-0.3 * np.exp(0.1 * rng.normal(size=6)), level=0.9) for _ in range(600)
    ]
    assert 0.86 < np.mean([fit.low < -0.3 < fit.high for fit in fits]) < 0.94
    assert_allclose(theory.decay_rate(n, 3 * n**-0.25).samples_for(0.03), 1e8)

    sweep = pk.worst_case(
        make_three_state_mdp(0),
        pk.Measure(make_three_state_mdp(0).points),
        kernel=DELTA,
        eps=n[:3] ** -0.5,
        key=key,
    )
    sweep = sweep._replace(_upper=sweep.lower * np.array([1.5, 1.1, 1.3]))
    fitted = theory.decay_rate(sweep)
    for values in itertools.product(*zip(sweep.lower, sweep.upper, strict=True)):
        assert fitted.low <= np.polyfit(np.log(n[:3]), np.log(values), 1)[0] <= fitted.high
    with pytest.raises(ValueError, match="at least 3"):
        theory.decay_rate([1, 2], [2, 1])
