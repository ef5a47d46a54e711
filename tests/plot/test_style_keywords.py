"""Every `pk.plot` function applies matplotlib's style keywords, and their aliases, to its main artist."""

import io

import numpy as np
import pytest
from matplotlib.collections import Collection
from matplotlib.colors import LogNorm, to_rgba
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from support.saved_results import FIXTURE_DIRECTORY

import pkjax as pk
from pkjax import plot

GRID_MDP = pk.FiniteMDP(np.full((4, 2, 4), 0.25), np.eye(4)[0], 2, features=[[0, 0], [0, 1], [1, 0], [1, 1]])
PAIR_TABLE = np.arange(1.0, 9.0).reshape(4, 2)
UNIFORM_POLICY = np.full((4, 2), 0.5)
COLOR = "#123456"


@pytest.fixture(scope="module")
def results():
    saved, theory, logs = (
        pk.load(FIXTURE_DIRECTORY / f"version1{suffix}.pkjax") for suffix in ("", "-theory", "-logs")
    )
    by_type = {type(result).__name__: result for result in theory["others"]}
    without_radius = logs["estimate"]._replace(_interval_model=None)
    return saved | theory | logs | by_type | {"estimate_without_radius": without_radius}


@pytest.fixture
def ax():
    return Figure().subplots()


def get_first_column(points):
    return points[:, 0]


def get_artist_style(artist):
    """Return the RGBA color, the line width and whether the line is dashed."""
    if isinstance(artist, Collection):
        color = artist.get_edgecolor()[0]
        return color, artist.get_linewidth()[0], artist.get_linestyle()[0][1] is not None
    color = (
        to_rgba(artist.get_color(), artist.get_alpha()) if hasattr(artist, "get_color") else artist.get_fc()
    )
    return color, artist.get_linewidth(), artist.get_linestyle() not in ("-", "solid", "None")


# Each case is the function, its arguments (a string is a key of `results`), and the main artist's location.
COLORED_CASES = {
    "complexity": (plot.complexity, ["response"], "lines", 0),
    "complexity-lower": (plot.complexity, ["response"], "lines", 1),
    "spectrum": (plot.spectrum, ["spectrum"], "lines", 0),
    "history": (plot.history, ["worst"], "lines", 0),
    "errors": (plot.errors, ["Errors"], "lines", 0),
    "decay": (plot.decay, ["Decay"], "lines", 1),
    "sensitivity": (plot.sensitivity, ["estimate"], "lines", 0),
    "coverage": (plot.coverage, ["coverage"], "collections", 1),
    "blame": (plot.blame, ["coverage"], "patches", 0),
    "bounds": (plot.bounds, ["baseline"], "patches", 0),
    "trials": (plot.trials, ["Trials"], "patches", 0),
    "design-vlines": (plot.design, [pk.Measure([0, 1])], "collections", 0),
    "design-scatter": (plot.design, [pk.Measure(np.eye(2))], "collections", 0),
    "witness-interval": (plot.witness, [get_first_column, pk.Box(-1, 1)], "lines", 0),
    "witness-circle": (plot.witness, [get_first_column, pk.Sphere(2)], "lines", 0),
    "witness-points-1d": (plot.witness, [get_first_column, np.arange(3)], "lines", 0),
    "witness-points-2d": (plot.witness, [get_first_column, np.eye(2)], "collections", 0),
    "policy": (plot.policy, ["continuous", pk.Box(-1, 1)], "lines", 0),
    "draw-errorbar": (plot.draw, ["estimate_without_radius"], "lines", 0),
}
COLORMAPPED_CASES = {
    "design": (plot.design, [GRID_MDP.measure(PAIR_TABLE), GRID_MDP], "images", 0),
    "witness-mdp": (plot.witness, [get_first_column, GRID_MDP], "images", 0),
    "witness-box": (plot.witness, [get_first_column, pk.Box(-1, [1, 2])], "collections", 0),
    "witness-sphere": (plot.witness, [get_first_column, pk.Sphere(3)], "collections", 0),
    "witness-points": (plot.witness, [get_first_column, np.eye(2)], "collections", 0),
    "policy-mdp": (plot.policy, [UNIFORM_POLICY, GRID_MDP], "images", 0),
    "policy-table": (plot.policy, [UNIFORM_POLICY], "images", 0),
    "draw-hard-pair": (plot.draw, ["pair"], "images", 0),
}


def draw_main_artist(case, results, ax, **style):
    function, arguments, container, index = case
    arguments = [results[argument] if isinstance(argument, str) else argument for argument in arguments]
    assert function(*arguments, ax=ax, **style) is ax
    return getattr(ax, container)[index]


def test_cases_cover_every_plot_function():
    covered = {case[0].__name__ for case in [*COLORED_CASES.values(), *COLORMAPPED_CASES.values()]}
    # These draw several panels, and have their own tests.
    assert covered | {"dynamics", "learning_curve", "pairs"} == set(plot.__all__)


@pytest.mark.parametrize("keywords", [("color", "linewidth", "linestyle"), ("c", "lw", "ls")], ids="-".join)
@pytest.mark.parametrize("name", COLORED_CASES)
def test_style_overrides_defaults_of_main_artist(name, keywords, results, ax):
    style = dict(zip(keywords, (COLOR, 3.5, "--"), strict=True))
    artist = draw_main_artist(COLORED_CASES[name], results, ax, alpha=0.7, **style)
    color, linewidth, is_dashed = get_artist_style(artist)
    assert_allclose(color, to_rgba(COLOR, 0.7))
    assert linewidth == 3.5 and is_dashed


@pytest.mark.parametrize("name", COLORMAPPED_CASES)
def test_colormap_keywords_override_defaults(name, results, ax):
    artist = draw_main_artist(COLORMAPPED_CASES[name], results, ax, cmap="magma", vmin=-7, vmax=9, alpha=0.7)
    assert (artist.get_cmap().name, artist.get_clim(), artist.get_alpha()) == ("magma", (-7, 9), 0.7)


@pytest.mark.parametrize("name", COLORMAPPED_CASES)
def test_norm_replaces_default_limits(name, results, ax):
    norm = LogNorm(0.1, 10)
    assert draw_main_artist(COLORMAPPED_CASES[name], results, ax, norm=norm).norm is norm
    assert (norm.vmin, norm.vmax) == (0.1, 10)


@pytest.mark.parametrize(
    "name",
    [
        "response",
        "worst",
        "design",
        "baseline",
        "fit",
        "tabular",
        "spectrum",
        "Errors",
        "Decay",
        "Trials",
        "coverage",
        "estimate",
    ],
)
def test_draw_forwards_style(name, results, ax):
    plot.draw(results[name], ax=ax, gid="main")
    assert ax.findobj(lambda artist: artist.get_gid() == "main")


def test_pairs_styles_every_panel():
    figure = plot.pairs(GRID_MDP, PAIR_TABLE, cmap="magma", alpha=0.7, interpolation="bilinear")
    images = [image for ax in figure.axes for image in ax.images]
    actual = [(image.get_cmap().name, image.get_alpha(), image.get_interpolation()) for image in images]
    assert actual == [("magma", 0.7, "bilinear")] * 2


@pytest.mark.parametrize("make_norm", [LogNorm, lambda: "log"], ids=["instance", "name"])
def test_pairs_scales_norm_to_all_panels(make_norm):
    figure = plot.pairs(GRID_MDP, PAIR_TABLE, norm=make_norm())
    assert [image.get_clim() for ax in figure.axes for image in ax.images] == [(1, 8)] * 2


def test_complexity_band_takes_line_color_and_keeps_other_defaults(results, ax):
    plot.complexity(results["response"], ax=ax, c=COLOR, ms=9)
    assert [(line.get_marker(), line.get_markersize()) for line in ax.lines] == [("v", 9), ("^", 9)]
    assert_allclose(ax.collections[0].get_facecolor(), [to_rgba(COLOR, 0.2)])


def test_bounds_upper_bar_is_lighter_in_same_color(results, ax):
    lower_bar, upper_bar = plot.bounds(results["baseline"], ax=ax, fc=COLOR, alpha=0.5).patches
    assert_allclose([lower_bar.get_fc(), upper_bar.get_fc()], [to_rgba(COLOR, 0.5), to_rgba(COLOR, 0.15)])


def test_design_maps_array_c_through_colormap(ax):
    plot.design(pk.Measure(np.eye(2)), ax=ax, c=[3.0, 4.0], cmap="magma").figure.savefig(io.BytesIO())
    assert ax.collections[0].get_array().tolist() == [3, 4] and ax.collections[0].get_cmap().name == "magma"


def test_alias_together_with_full_name_raises(results, ax):
    with pytest.raises(TypeError, match="aliases"):
        plot.spectrum(results["spectrum"], ax=ax, lw=1, linewidth=2)


def test_unknown_keyword_raises(results, ax):
    with pytest.raises(AttributeError, match="colour"):
        plot.spectrum(results["spectrum"], ax=ax, colour="red")
