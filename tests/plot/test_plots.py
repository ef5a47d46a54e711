"""Plots show the values stored in each result."""

import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from support.saved_results import FIXTURE_DIRECTORY

import pkjax as pk
from pkjax import plot

SAVED_RESULTS, THEORY_RESULTS, LOG_RESULTS = (
    pk.load(FIXTURE_DIRECTORY / f"version1{name}.pkjax") for name in ("", "-theory", "-logs")
)
RESULTS = {
    **{
        name: SAVED_RESULTS[name]
        for name in ("moving", "barron", "fit", "response", "worst", "design", "baseline")
    },
    **{name: SAVED_RESULTS[name] for name in ("reward", "tabular", "bound", "continuous", "network")},
    "estimate": LOG_RESULTS["estimate"],
    "coverage": LOG_RESULTS["coverage"],
    "estimate_without_model": LOG_RESULTS["estimate"]._replace(_interval_model=None),
    "single_response": SAVED_RESULTS["response"][0],
    **{
        type(result).__name__: result
        for result in (
            THEORY_RESULTS["family"],
            THEORY_RESULTS["pair"],
            THEORY_RESULTS["spectrum"],
            *THEORY_RESULTS["others"],
        )
    },
}


def test_pairs_draws_each_pair_in_its_grid_cell():
    mdp = pk.envs.finite("CliffWalking-v1", 2)
    table = np.arange(192.0).reshape(48, 4)
    assert_allclose(pk.plot.pairs(mdp, table).axes[3].images[0].get_array(), table[:, 3].reshape(4, 12))


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.mark.parametrize("name", RESULTS)
def test_draw_uses_given_axes_for_every_result(name, ax):
    domain = pk.Box(-1, 1) if name in ("continuous", "network") else None
    assert plot.draw(RESULTS[name], domain, ax=ax) is ax
    assert ax.has_data() and ax.get_xlabel()
    ax.figure.savefig(io.BytesIO())


def test_complexity_plots_both_bounds_against_n(ax):
    sweep = SAVED_RESULTS["response"]
    upper, lower = plot.complexity(sweep, ax=ax, label="$5 or $6^").lines
    assert_allclose(upper.get_xdata(), [25, 100])
    assert_allclose([lower.get_ydata(), upper.get_ydata()], [sweep.lower[::-1], sweep.upper[::-1]])
    ax.figure.savefig(io.BytesIO())


def test_design_on_grid_has_one_stripe_per_action(ax):
    mdp = pk.envs.finite("FrozenLake-v1", 3)
    table = np.zeros((16, 4))
    table[6, 1] = 1
    image = plot.design(mdp.measure(table), mdp, ax=ax).images[0].get_array()
    assert image.shape == (4, 16) and image[1, 2 * 4 + 1] == image.sum() == 1


@pytest.mark.parametrize(
    "domain", [pk.Box(-1, 1), pk.Box(-1, [1, 2]), pk.Sphere(2), pk.Sphere(3), np.eye(4) * 2 - 1]
)
def test_witness_plots_function_over_entire_domain(domain, ax):
    plot.witness(lambda x: x[:, 0], domain, ax=ax)
    values = ax.lines[0].get_ydata() if ax.lines else ax.collections[0].get_array()
    assert_allclose([values.min(), values.max()], [-1, 1], atol=1e-3)


def test_errors_and_spectrum_plot_result_values():
    errors = RESULTS["Errors"]
    line = plot.errors(errors, ax=Figure().subplots()).lines[0]
    assert_array_equal(line.get_xydata(), np.c_[errors.n**2, errors.errors.mean(1)])
    spectrum_axes = plot.spectrum(
        pk.theory.mercer(pk.kernels.Linear() + pk.kernels.Constant(), pk.Sphere(3)), ax=Figure().subplots()
    )
    assert_allclose(spectrum_axes.lines[0].get_xydata(), [[1, 1], [1, 1], [4, 1 / 3]])
    with pytest.raises(TypeError, match="mercer"):
        plot.spectrum(errors, ax=spectrum_axes)
