"""A subclass of `pk.families.Family`, against enumeration and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pkjax as pk
from pkjax.families import DensityRatio, Family, Listed, Parametric, Points, Policies, Union

pytestmark = pytest.mark.no_xla_optimizations

OFFSETS = np.array([-0.25, 0.25])
NU = pk.Measure(np.linspace(-1.5, 0.5, 9))
KERNEL = pk.kernels.Gaussian()


class Shifts(Family):
    """The uniform distribution on `shift + OFFSETS`, for each `|shift| <= limit`."""

    limit: float

    def sample_params(self, key):
        return {"shift": 3 * jax.random.normal(key)}

    def project_params(self, params):
        return {"shift": jnp.clip(params["shift"], -self.limit, self.limit)}

    def build_member(self, params):
        return pk.Measure(params["shift"] + OFFSETS)


class BoundedShifts(Shifts):
    radius: float

    def get_support(self):
        return pk.Box(-self.radius, self.radius)


def find_worst_case(family, key):
    return pk.worst_case(family, NU, kernel=KERNEL, eps=0.1, key=key, starts=8, iterations=30)


def get_first_column(points):
    return points[:, 0]


def test_builtin_families_subclass_family():
    assert all(issubclass(cls, Family) for cls in (DensityRatio, Listed, Parametric, Points, Policies, Union))


def test_worst_case_matches_enumeration_and_has_trivial_upper_bound(key):
    grid = Listed([pk.Measure(shift + OFFSETS) for shift in np.linspace(-1, 1, 21)])
    expected, actual = find_worst_case(grid, key), find_worst_case(Shifts(1.0), key)
    assert_allclose([actual.lower, actual.value], expected.value, rtol=1e-3)
    assert actual.params["shift"] == 1
    assert_allclose(actual.upper, 1, rtol=1e-5)


def test_get_support_tightens_upper_bound_unless_violated(key):
    actual = find_worst_case(BoundedShifts(1.0, 1.25), key)
    point_masses = find_worst_case(Points(np.linspace(-1.25, 1.25, 51)), key)
    assert actual.lower <= point_masses.lower <= actual.upper <= 1.01 * point_masses.upper < 0.9
    assert find_worst_case(BoundedShifts(1.0, 1.2), key).upper == np.inf


def test_worst_case_of_union_under_jit_matches_closed_form(key):
    # With a linear kernel and nu = delta_1, the response to rho is eps * |mean of rho|.
    @jax.jit
    def compute_value(family):
        union = Union([Points([0.5]), family])
        return pk.worst_case(union, pk.Measure([1.0]), kernel=pk.kernels.Linear(), eps=0.1, key=key).value

    assert_allclose([compute_value(Shifts(2.0)), compute_value(Shifts(0.25))], [0.2, 0.05], rtol=1e-3)


def test_seminorm_traces_subclass_on_each_call(key):
    settings = {"scale": 1.0}

    class ScaledShifts(Shifts):
        def build_member(self, params):
            return pk.Measure(settings["scale"] * params["shift"] + OFFSETS)

    union = Union([ScaledShifts(2.0), Points([1.0])])
    assert_allclose(pk.seminorm(get_first_column, union, key=key), 2, rtol=1e-6)
    settings["scale"] = 3.0
    assert_allclose(pk.seminorm(get_first_column, union, key=key), 6, rtol=1e-6)


def test_search_projects_after_each_step(key):
    class Mixtures(Family):
        def sample_params(self, key):
            return jax.random.uniform(key, minval=0.4, maxval=0.6)

        def project_params(self, weight):
            return jnp.clip(weight, 0.25, 0.75)

        def build_member(self, weight):
            return pk.Measure([0.0, 1.0], jnp.stack([1 - weight, weight]))

    assert_allclose(pk.seminorm(get_first_column, Mixtures(), key=key), 0.75, rtol=1e-6)


def test_complexity_brackets_closed_form(key):
    # The best design is a point mass at 4, where the response is eps * limit / 4.
    options = {"kernel": pk.kernels.Linear(), "eps": 0.1, "key": key, "domain": [1.0, 4.0]}
    result = pk.complexity(BoundedShifts(1.0, 1.25), **options)
    assert_allclose([result.lower, result.found], 0.025, rtol=1e-2)
    assert result.lower <= 0.025 <= result.upper < 0.05  # Without `get_support` it is infinite.


@pytest.mark.parametrize(
    ("method", "function", "error", "message"),
    [
        ("sample_params", Family.sample_params, NotImplementedError, "Invalid must implement sample_params"),
        ("build_member", lambda _, params: params["shift"], TypeError, r"Invalid.build_member\(params\)"),
        ("build_member", lambda _, params: float(params["shift"]), TypeError, "methods of Invalid are diff"),
        ("project_params", lambda _, params: params["shift"], ValueError, "must return the shapes"),
        ("get_support", lambda _: (0, 1), TypeError, "must return a Box, a Sphere or None"),
        ("get_support", lambda _: pk.Sphere(3), ValueError, "get_support"),
    ],
)
def test_invalid_subclass_raises(key, method, function, error, message):
    with pytest.raises(error, match=message):
        find_worst_case(type("Invalid", (Shifts,), {method: function})(1.0), key)


def test_errors_name_the_subclass(key):
    with pytest.raises(ValueError, match="key is required with a Shifts family"):
        pk.seminorm(get_first_column, Shifts(1.0))
    with pytest.raises(ValueError, match="domain is required with a Shifts family"):
        pk.complexity(Shifts(1.0), kernel=KERNEL, eps=0.1, key=key)
