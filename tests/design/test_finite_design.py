"""`complexity` on small MDPs against enumeration: bounds, certificates and stopping criteria."""

import _thread
import dataclasses
import itertools
import signal
from unittest import mock

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.mdps import (
    PAIR_KERNEL,
    compute_pair_gram,
    enumerate_step_responses,
    make_random_problem,
    stack_occupancies,
)

import pkjax as pk
from pkjax import kernels as K
from pkjax._src.design import finite_design, loop_control, working_set

pytestmark = pytest.mark.default_xla_settings
DYNAMICS_AND_KERNELS = [(False, "Laplace"), (True, "Laplace"), (True, "Linear")]
SEEDS = [
    pytest.param(range(6), id="6_seeds"),
    pytest.param(range(6, 50), id="44_seeds", marks=pytest.mark.long),
]


@pytest.fixture
def disable_enumeration(monkeypatch):
    """Use the code path for MDPs that have too many policies to enumerate."""
    monkeypatch.setattr(working_set, "enumerate_occupancies", lambda *_: None)


def assert_matches_enumeration(result, mdp, eps, kernel_name):
    """Recompute both bounds from `result.design` and the certificate's witness values."""
    expected = enumerate_step_responses(mdp, result.design, eps, kernel_name).max()
    certificate = result.certificate
    assert max(result.lower, result.found) <= expected * (1 + 1e-7) <= result.upper * (1 + 2e-7)
    assert_allclose(result.found, expected, rtol=1e-3)
    witnesses = certificate.witnesses
    rhos = stack_occupancies(mdp)
    coefficients = np.linalg.lstsq(compute_pair_gram(mdp, kernel_name), witnesses.T, rcond=1e-12)[0].T
    assert_allclose(coefficients @ compute_pair_gram(mdp, kernel_name), witnesses, atol=1e-8)
    assert ((witnesses * coefficients).sum(1) <= 1 + 1e-7).all()
    seminorm_lower_bound = np.abs(witnesses @ rhos.T).max(1).min()
    max_mean_square = (certificate.mixture @ witnesses**2).max()
    assert result.lower <= seminorm_lower_bound * min(1, eps / max_mean_square**0.5) * (1 + 1e-8)
    assert result.verify()


def iterate_small_problems(by_step, kernel_name, seeds):
    for seed in seeds:
        mdp, _, eps = make_random_problem(seed, by_step, state_count=3)
        kernel = K.StateAction(getattr(K, kernel_name)())
        yield mdp, eps, {"kernel": kernel, "eps": eps, "key": jax.random.key(seed)}


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize(("by_step", "kernel_name"), DYNAMICS_AND_KERNELS)
def test_complexity_bracket_is_tight_with_enumerated_policies(by_step, kernel_name, seeds):
    for mdp, eps, options in iterate_small_problems(by_step, kernel_name, seeds):
        result = pk.complexity(mdp, **options)
        assert_matches_enumeration(result, mdp, eps, kernel_name)
        assert result.upper <= 1.005 * result.lower


@pytest.mark.usefixtures("disable_enumeration")
@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize(("by_step", "kernel_name"), DYNAMICS_AND_KERNELS)
def test_complexity_bounds_hold_with_optimized_multipliers(by_step, kernel_name, seeds):
    multiplier_count = 0
    for mdp, eps, options in iterate_small_problems(by_step, kernel_name, seeds):
        result = pk.complexity(mdp, **options, max_rounds=6)
        assert_matches_enumeration(result, mdp, eps, kernel_name)
        multiplier_count += len(result.certificate.multipliers)
    assert multiplier_count >= len(seeds) // 6


@pytest.mark.usefixtures("disable_enumeration")
def test_complexity_bounds_hold_above_multiplier_limit(key, monkeypatch):
    monkeypatch.setattr(working_set, "fits_multiplier_limit", lambda _: False)
    mdp = make_random_problem(2, state_count=3)[0]
    with mock.patch.object(
        finite_design, "_minimize_loss_and_bound", wraps=finite_design._minimize_loss_and_bound
    ) as minimize_mock:
        result = pk.complexity(mdp, kernel=PAIR_KERNEL, eps=0.1, key=key, max_rounds=14)
    assert_matches_enumeration(result, mdp, 0.1, "Laplace")
    assert not result.certificate.multipliers and minimize_mock.call_count == 2


@pytest.mark.usefixtures("disable_enumeration")
def test_verify_rejects_each_corrupted_field(key, tmp_path):
    mdp, _, _ = make_random_problem(2, state_count=3)
    result = pk.complexity(mdp, kernel=PAIR_KERNEL, eps=0.1, key=key, max_rounds=8)
    certificate, design = result.certificate, result.design
    pk.save(tmp_path / "result", result)
    assert certificate.multipliers and pk.load(tmp_path / "result").verify()
    scaled_functions = certificate.functions._replace(scale=certificate.functions.scale * 100)
    certificate_corruptions = {
        "norm above 1": {"functions": scaled_functions, "witnesses": certificate.witnesses * 100},
        "stored values differ": {"witnesses": certificate.witnesses * 0.99},
        "mean of only": {"seminorm_lower_bound": certificate.seminorm_lower_bound * 1.01},
        "exposure is": {"max_mean_square": certificate.max_mean_square * 0.99},
        "mixture is not": {"mixture": certificate.mixture * 0.9},
        "upper bound of": {"multipliers": ()},
    }
    for message, changes in certificate_corruptions.items():
        with pytest.raises(pk.VerificationError, match=message):
            dataclasses.replace(result, certificate=dataclasses.replace(certificate, **changes)).verify()
    result_corruptions = {
        "lower bound of": {"lower": result.lower * 1.01},
        "upper bound of": {"_upper": result.upper * 0.999},
        "design is not": {"design": design._replace(weights=design.weights * 2)},
    }
    for message, changes in result_corruptions.items():
        with pytest.raises(pk.VerificationError, match=message):
            dataclasses.replace(result, **changes).verify()


def test_verify_accepts_sweep_and_requires_unsaved_kernel(key, tmp_path):
    def kernel(x, y):
        return 1 / (1 + ((x - y) ** 2).sum())

    family = pk.families.Union([pk.families.Points([0, 1]), pk.families.Listed([pk.Measure([2, 3])])])
    results = pk.complexity(family, kernel=kernel, eps=[0.1, 0.3], key=key, domain=[0, 1, 2.5])
    pk.save(tmp_path / "results", results)
    loaded = pk.load(tmp_path / "results")
    assert results.verify() and loaded.verify(kernel)
    with pytest.raises(ValueError, match="kernel="):
        loaded.verify()
    with pytest.raises(pk.VerificationError):
        loaded.verify(K.Gaussian())


@pytest.mark.usefixtures("disable_enumeration")
@pytest.mark.parametrize("report_count", [1, 9])
def test_complexity_returns_valid_bounds_after_interrupt_in_either_stage(
    report_count, key, monkeypatch, request
):
    # A job started in the background inherits an ignored SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    mdp = make_random_problem(2, state_count=3)[0]
    call_counter = itertools.count(1)
    monkeypatch.setattr(
        loop_control.StoppingCriteria,
        "report_progress",
        lambda *_: next(call_counter) == report_count and _thread.interrupt_main(),
    )
    results = pk.complexity(mdp, kernel=PAIR_KERNEL, eps=[0.1, 0.2], key=key, max_rounds=6, rtol=1e-6)
    assert (
        next(call_counter) == report_count + 1
        and results.interrupted.all()
        and "interrupted=True" in repr(results)
    )
    for result in results:
        assert_matches_enumeration(result, mdp, float(result.eps), "Laplace")
    with pytest.raises(KeyboardInterrupt):
        _thread.interrupt_main()
        sum(range(10**6))


@pytest.mark.usefixtures("disable_enumeration")
def test_complexity_round_count_depends_on_rtol_and_limits(key, monkeypatch):
    mdp = make_random_problem(2, state_count=3)[0]
    rounds = []
    monkeypatch.setattr(loop_control.StoppingCriteria, "report_progress", lambda *_: rounds.append(1))

    def run_complexity(**options):
        rounds.clear()
        result = pk.complexity(mdp, kernel=PAIR_KERNEL, eps=0.1, key=key, **options)
        assert_matches_enumeration(result, mdp, 0.1, "Laplace")
        return len(rounds), result.upper / result.lower

    timeout_rounds, timeout_ratio = run_complexity(max_seconds=1e-9)
    limited_rounds, limited_ratio = run_complexity(max_rounds=2)
    rtol_rounds, rtol_ratio = run_complexity(rtol=0.03)
    assert timeout_rounds == 0 and limited_rounds == 4 and 4 < rtol_rounds < 60
    assert rtol_ratio <= 1.03 and rtol_ratio < min(limited_ratio, timeout_ratio)


@pytest.mark.parametrize("kernel", [K.Linear(), K.Gaussian(3.0), K.Gaussian(30.0)], ids=repr)
def test_verify_accepts_valid_results_at_small_eps(kernel, key):
    rng = np.random.default_rng(1)
    mdp = pk.FiniteMDP(rng.dirichlet(np.ones(3), (3, 2)), np.ones(3) / 3, 2, features=rng.random((3, 1)))
    assert pk.complexity(mdp, kernel=kernel, eps=np.geomspace(1e-2, 1e-7, 11), key=key, max_rounds=3).verify()
