"""Derived results keep the radius, confidence level and assumptions of their inputs."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pkjax as pk
from pkjax import kernels as K
from pkjax import theory
from pkjax._src.theory import sample_complexity

pytestmark = pytest.mark.no_xla_optimizations
DELTA = K.Delta()


@pytest.fixture(scope="module")
def family_complexity():
    arms = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 1)
    return theory.complexity([arms], kernel=DELTA, n=100, key=jax.random.key(0), radius=2)


def test_error_floor_uses_stored_radius(family_complexity, tmp_path):
    pk.save(tmp_path / "result", family_complexity)
    for result in family_complexity, pk.load(tmp_path / "result"):
        assert_allclose(theory.error_floor(result), np.sqrt(2 / 100) / 12, rtol=3e-3)
    assert theory.error_floor(family_complexity, radius=2).radius == 2
    with pytest.raises(ValueError, match="radius is 1, but result was computed for radius=2"):
        theory.error_floor(family_complexity, radius=1)


def test_error_floor_keeps_level_and_assumed_peak(family_complexity):
    result = family_complexity.fixed._replace(level=np.float64(0.9), assumed_peak=np.float64(4))
    sweep = theory.error_floor(result.stack_results([result] * 3))
    for bound in theory.error_floor(result), sweep, sweep[1], pickle.loads(pickle.dumps(sweep[1:])):
        assert (bound.level, bound.assumed_peak, bound.proved) == (0.9, 4, False)
        assert "level=0.9" in repr(bound) and "above 4" in bound.assumptions[-1]
        assert_allclose(jnp.asarray(bound), float(result.lower) / 12, rtol=1e-6)
    assert isinstance(sweep[0], float) and type(2 * sweep) is np.ndarray


def test_decay_rate_subtracts_failure_probability_of_brackets(family_complexity):
    result = family_complexity.fixed._replace(level=np.float64(0.99))
    sweep = result.stack_results([result._replace(eps=np.float64(eps)) for eps in (0.1, 0.2, 0.3)])
    assert_allclose(theory.decay_rate(sweep).level, 0.92)


def test_samples_needed_over_policies_uses_new_keys_and_keeps_conditions(
    family_complexity, key, monkeypatch, tmp_path
):
    keys, failure_probabilities = [], []

    def compute_complexity(family, *, eps, key, level, **options):
        keys.append(tuple(jax.random.key_data(key).tolist()))
        failure_probabilities.append(1 - level)
        return family_complexity.fixed._replace(lower=eps**0.5, _upper=1.0, assumed_peak=4.0)

    monkeypatch.setattr(sample_complexity, "compute_quick_complexity", compute_complexity)
    walk = pk.Simulator(lambda key, h, x, action: (x + action, 0.0, False), lambda key: 0.0, 2, 2)
    result = theory.samples_needed(pk.families.Policies(walk), 0.1, kernel=K.Linear(), key=key, level=0.9)
    assert len(set(keys)) == len(keys) > 1 and sum(failure_probabilities) <= 0.1
    pk.save(tmp_path / "budget", result)
    for budget in result, pk.load(tmp_path / "budget"):
        assert (budget.level, budget.assumed_peak, budget.proved) == (0.9, 4, False)


def test_trials_inherit_proved_flag_of_hard_pair(key):
    mdp = pk.FiniteMDP(np.eye(3)[[[1, 2], [1, 1], [2, 2]]], [1, 0, 0], 2, rewards=np.zeros((3, 2)))
    pair = theory.HardPair(
        null=mdp,
        alternative=mdp,
        step=0,
        gap=1.0,
        divergence=0.5,
        proved=False,
        member=0,
        plan=theory.FixedSampler(),
        n=2,
        noise=0.05,
    )
    assert "proved=False" in repr(pair.test(lambda simulator, key: 0.0, key=key, trials=1, simulator=True))
