"""The experiments that `pkjax reproduce` runs to test the paper's claims."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from jaxtyping import Array
from numpy.typing import ArrayLike

from pkjax._src.design.complexity import compute_quick_complexity
from pkjax._src.domains import Sphere
from pkjax._src.envs import tabular_adapters
from pkjax._src.kernels.dot_product import NTK, Linear
from pkjax._src.kernels.gram import mmd
from pkjax._src.kernels.stationary import Delta, Laplace, Matern32, PowerLaw, StateAction
from pkjax._src.learning.fitted_q import fitted_q
from pkjax._src.learning.fitted_reward import fitted_reward
from pkjax._src.learning.learned import Learned
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.mdp.simulator import Simulator
from pkjax._src.measures import Measure
from pkjax._src.plot import charts, dispatch, heatmaps
from pkjax._src.response.brackets import Bracket
from pkjax._src.response.response import response
from pkjax._src.search.density_ratio import DensityRatio
from pkjax._src.search.families import Points
from pkjax._src.search.worst_case import worst_case
from pkjax._src.theory.assumptions import bellman_check, concentrability_bound
from pkjax._src.theory.eigenvalue_bounds import eigenvalue_bounds
from pkjax._src.theory.examples import SphereWalk
from pkjax._src.theory.family_complexity import complexity, sampler_response
from pkjax._src.theory.lower_bounds import Trials, error_floor, hard_pair
from pkjax._src.theory.rates import Errors, decay_rate, regression_errors, regrets
from pkjax._src.theory.samplers import FixedSampler, TwoStageSampler
from pkjax._src.theory.spectra import mercer, sphere_complexity

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The kernel, the dimension, and Delta at n = 1e2, 1e4 and 1e6.
_SPHERE_REFERENCES = {
    "PowerLaw(2) on the circle": (PowerLaw(2.0), 2, [0.5707485, 0.1855813, 0.0588396]),
    "Laplace, d = 2": (Laplace(), 2, [0.590795, 0.188268, 0.059539]),
    "Laplace, d = 3": (Laplace(), 3, [0.774170, 0.365452, 0.169681]),
    "NTK, d = 3": (NTK(), 3, [0.501486, 0.181001, 0.082028]),
}
# The horizon, and the returns of the optimal and the uniform policy.
_RETURN_REFERENCES = {
    "FrozenLake-v1": (100, 0.7441902878, 0.0139397960),
    "FrozenLake8x8-v1": (200, 0.9132201502, 0.0019013955),
    "Taxi-v4": (50, 7.93, -196.6168323),
    "CliffWalking-v1": (30, -13, -376.4795527),
    "Sepsis/ICU-Sepsis-v2": (500, 0.8751416996, 0.7800709046),
}
_TABULAR_KERNEL = StateAction(Delta())
_STATE_COUNT = 7
_HORIZON = 3
_QUERY_COUNT = 120
_TRIAL_COUNT = 100
_SAMPLE_SIZES = np.geomspace(1e1, 1e5, 5)
# The largest accepted difference between the slope over a finite range of n and the asymptotic slope.
_SLOPE_TOLERANCE = 0.005


class _Claim(NamedTuple):
    """A statement and the result of testing it. The field names are keys of the JSON output."""

    source: str
    statement: str
    measured: str
    held: bool | np.bool_ | Array
    # An erratum is expected to fail as printed.
    erratum: bool = False


def _add_panels(figure: Figure, *titles: str) -> list[Axes]:
    """Add a row of axes to `figure`, one for each title."""
    figure.set_size_inches(5.5 * len(titles), 4)
    return [figure.add_subplot(1, len(titles), i + 1, title=title) for i, title in enumerate(titles)]


def _format_numbers(numbers: ArrayLike, digits: int = 3) -> str:
    return ", ".join(f"{x:.{digits}g}" for x in np.ravel(numbers))


def _build_bracket_claim(statement: str, result: Bracket, expected: np.ndarray) -> _Claim:
    lower, upper = np.asarray(result.lower), np.asarray(result.upper)
    return _Claim(
        source="Reference",
        statement=statement,
        measured="{} to {}, against {}".format(*(_format_numbers(x, 6) for x in (lower, upper, expected))),
        held=np.all((lower <= expected + 1e-6) & (expected <= upper + 1e-6) & (upper <= 1.01 * lower)),
    )


def _build_value_claim(subject: str, actual: ArrayLike, expected: ArrayLike, rtol: float) -> _Claim:
    return _Claim(
        source="Reference",
        statement=f"{subject} {_format_numbers(expected, 7)}",
        measured=_format_numbers(actual, 7),
        held=np.allclose(actual, expected, rtol=rtol, atol=0),
    )


def _reproduce_closed_forms(key: Array, figure: Figure) -> Iterator[_Claim]:
    left, right = _add_panels(figure, "Nine arms", "The design for quadratics, at eps = 0.2")
    arms = np.arange(9)
    eps = np.array([0.03, 0.1, 0.3, 0.5])
    result = compute_quick_complexity(Points(arms), kernel=Delta(), eps=eps, key=key)
    yield _build_bracket_claim("K arms have Delta = min(1, eps sqrt K)", result, np.minimum(1, 3 * eps))
    charts.complexity(result, ax=left)

    ratio_result = worst_case(DensityRatio(Measure(arms), 2), Measure(arms), kernel=Delta(), eps=eps, key=key)
    statement = "Densities of norm M on K arms have response M min(eps, K^(-1/2))"
    yield _build_bracket_claim(statement, ratio_result, 2 * np.minimum(eps, 1 / 3))

    grid = np.linspace(-1, 1, 21)
    quadratics = Points(np.vander(grid, 3) / 3**0.5)
    result = compute_quick_complexity(quadratics, kernel=Linear(), eps=[0.2, 0.3], key=key)
    statement = "Quadratics on 21 points, at eps = 0.2 and 0.3"
    yield _build_bracket_claim(statement, result, np.array([0.346410, 0.492692]))
    heatmaps.design(Measure(grid, result[0].design.weights), ax=right)

    for name, (kernel, dim, expected) in _SPHERE_REFERENCES.items():
        deltas = sphere_complexity(kernel, dim, [0.1, 0.01, 0.001])
        yield _build_value_claim(f"{name}: Delta is", deltas, expected, rtol=1e-5)


def _reproduce_environment_returns(key: Array, figure: Figure) -> Iterator[_Claim]:
    for name, (horizon, *expected) in _RETURN_REFERENCES.items():
        mdp = tabular_adapters.finite(name, horizon)
        returns = [mdp.optimal_value(), mdp.value(np.full(mdp.shape, 1 / mdp.shape[1]))]
        subject = f"{name}, H = {horizon}: the optimal and uniform policies return"
        yield _build_value_claim(subject, returns, expected, rtol=1e-6)


def _reproduce_duality(key: Array, figure: Figure) -> Iterator[_Claim]:
    (ax,) = _add_panels(figure, "The worst perturbation")
    nu = Measure(np.asarray(jax.random.normal(key, (60,)), np.float64))
    rho = Measure([1.5, 2.0, 3.0])
    kernel = Matern32()
    eps = 0.05
    result = response(rho, nu, kernel=kernel, eps=eps)
    g_nu = Measure(nu.points, nu.weights * result.g, normalize=False)
    infimum = float(mmd(rho, g_nu, kernel=kernel)) + eps * np.sqrt(nu.weights @ np.asarray(result.g) ** 2)
    supremum = rho.weights @ np.asarray(result.witness(rho.points))
    yield _Claim(
        source="Proposition 1",
        statement="The supremum over perturbations equals the infimum over g",
        measured=f"{supremum:.5f} and {infimum:.5f}",
        held=abs(infimum - supremum) <= 2e-3 * supremum,
    )
    heatmaps.witness(result, ax=ax)
    ax.plot(nu.points, 0 * nu.points, "k|", label="nu")
    ax.plot(rho.points, result.witness(rho.points), "o", label="rho")
    ax.legend()


def _build_ring_mdp(move_probability: float = 0.7) -> FiniteMDP:
    """Build a cycle of states, with one action for each direction. The rewards have norm 1."""
    identity = np.eye(_STATE_COUNT)
    transitions = [
        move_probability * np.roll(identity, shift, 1) + (1 - move_probability) * identity
        for shift in (1, -1)
    ]
    rewards = np.cos(np.arange(2 * _STATE_COUNT) ** 2).reshape(-1, 2)
    return FiniteMDP(
        np.stack(transitions, 1), identity[0], _HORIZON, rewards=rewards / np.linalg.norm(rewards)
    )


def _build_absorbing_family(continuation_probability: float = 1.0) -> list[FiniteMDP]:
    """Build MDPs that each move from the initial state to a different absorbing state."""
    identity = np.eye(_STATE_COUNT)
    rewards = _build_ring_mdp().rewards
    termination = np.full((_STATE_COUNT, 2), 1 - continuation_probability)
    members = []
    for state in range(1, _STATE_COUNT):
        transitions = (
            identity[[state, *range(1, _STATE_COUNT)]][:, None].repeat(2, 1) * continuation_probability
        )
        members.append(FiniteMDP(transitions, identity[0], _HORIZON, rewards=rewards, ends=termination))
    return members


def _generate_failure_claims(source: str, name: str, trials: Trials, floor: float) -> Iterator[_Claim]:
    yield _Claim(
        source=source,
        statement=f"{name} has an error of gap / 3 or more with probability at least 1/4, on one of the pair",
        measured=f"{_format_numbers(trials.failures)} of {trials.errors.shape[1]} trials on each",
        held=trials.failures.max() >= 1 / 4,
    )
    mean_errors = abs(trials.errors).mean(1)
    yield _Claim(
        source=source,
        statement="Its mean error on one of them is at least Delta / 12",
        measured=f"{_format_numbers(mean_errors)}, against {floor:.3g}",
        held=mean_errors.max() >= floor,
    )


def _reproduce_theorem1(key: Array, figure: Figure) -> Iterator[_Claim]:
    titles = "The alternative's reward", "Algorithm 2 on the hard pair", "The likelihood-ratio test"
    left, middle, right = _add_panels(figure, *titles)
    mdp = _build_ring_mdp()
    delta = compute_quick_complexity(mdp, kernel=_TABULAR_KERNEL, eps=_QUERY_COUNT**-0.5, key=key)
    pair = hard_pair(mdp, delta.design, kernel=_TABULAR_KERNEL, n=_QUERY_COUNT, key=key)

    def run_fitted_reward(simulator: Simulator, key: Array) -> Learned:
        samples = _QUERY_COUNT // _HORIZON
        return fitted_reward(
            simulator,
            samples=samples,
            key=key,
            design=delta.design,
            kernel=_TABULAR_KERNEL,
            radius=1.0,
            noise=0,
        )

    trials = pair.test(run_fitted_reward, key=key, trials=_TRIAL_COUNT, simulator=True)
    yield from _generate_failure_claims("Theorem 1", "Algorithm 2", trials, float(error_floor(delta)))
    dispatch.draw(pair, ax=left)
    dispatch.trials(trials, ax=middle)

    # The optimal estimator knows the pair, queries only the step where they differ, and compares likelihoods.
    plan = FixedSampler(delta.design, steps=pair.step)
    alternative_rewards = pair.alternative.get_rewards()[pair.step]

    def compare_likelihoods(log: Transitions, key: Array) -> float:
        means = alternative_rewards[log.observations[:, 0].astype(int), log.actions]
        return pair.gap if means @ (log.rewards - means / 2) > 0 else 0.0

    trials = pair._replace(plan=plan).test(compare_likelihoods, key=key, trials=10 * _TRIAL_COUNT)
    yield _Claim(
        source="Theorem 1",
        statement="Even the optimal test fails with probability above 1/4, and not much more: 0.31 in theory",
        measured=f"{trials.failures.mean():.3f}",
        held=1 / 4 <= trials.failures.mean() <= 0.36,
    )
    dispatch.trials(trials, ax=right)


def _reproduce_theorem2(key: Array, figure: Figure) -> Iterator[_Claim]:
    left, right = _add_panels(figure, "Delta for six MDPs", "Fitted Q-iteration on the hard pair")
    family = _build_absorbing_family()
    delta = complexity(family, kernel=_TABULAR_KERNEL, n=_QUERY_COUNT, key=key)
    yield _Claim(
        source="Definition 3",
        statement="An adaptive sampler can have a smaller response than every fixed design",
        measured=f"Adaptive at most {delta.upper:.4g}, fixed at least {delta.fixed.lower:.4g}, "
        f"Delta at least {delta.lower:.4g}",
        held=bool(delta.lower <= delta.upper < delta.fixed.lower),
    )
    sampler = TwoStageSampler(family[0].measure(np.outer(np.eye(_STATE_COUNT)[0], [1, 1])))
    two_stage = sampler_response(family, sampler, kernel=_TABULAR_KERNEL, n=_QUERY_COUNT, key=key)
    yield _Claim(
        source="After Proposition 2",
        statement="The two-stage sampler covers each member without knowing it",
        measured=f"Its response is at most {two_stage.upper:.4g}",
        held=bool(delta.lower <= two_stage.upper < delta.fixed.lower),
    )
    pair = hard_pair(family, delta.design, kernel=_TABULAR_KERNEL, n=_QUERY_COUNT, key=key)
    trials = pair.test(
        lambda log, _: fitted_q(log, horizon=_HORIZON, kernel=_TABULAR_KERNEL, radius=1.0).q(0, [0]).max(),
        key=key,
        trials=_TRIAL_COUNT,
    )
    yield from _generate_failure_claims("Theorem 2", "Algorithm 3", trials, float(error_floor(delta)))
    dispatch.bounds(delta, ax=left)
    dispatch.trials(trials, ax=right)


def _build_rate_claim(result: Errors) -> _Claim:
    return _Claim(
        source=result.source,
        statement="The constant C does not grow with n",
        measured=f"The smallest C is {_format_numbers(result.constants)} for n = {_format_numbers(result.n)}",
        held=result.constants[-1] <= result.constants[:-1].max(),
    )


def _reproduce_theorem3(key: Array, figure: Figure) -> Iterator[_Claim]:
    left, right = _add_panels(figure, "Constrained regression", "The fitted reward algorithm")
    nu = Measure(np.linspace(-1, 1, 200))
    result = regression_errors(
        lambda x: np.exp(-abs(x[:, 0])), nu, kernel=Laplace(), n=[4, 16, 64, 256], key=key
    )
    yield _build_rate_claim(result)
    charts.errors(result, ax=left)

    result = regrets(_build_ring_mdp(), kernel=_TABULAR_KERNEL, n=[4, 8, 16, 32], key=key, trials=40)
    yield _build_rate_claim(result)
    ratios = result.errors / np.asarray(result.bounds)
    yield _Claim(
        source="Remark 3",
        statement="Regret is at most twice the sum of the rewards' errors in the Pi-norm",
        measured=f"Over {ratios.size} runs, regret reached {ratios.max():.2g} of that",
        held=ratios.max() <= 1,
    )
    charts.errors(result, ax=right)


def _reproduce_theorem4(key: Array, figure: Figure) -> Iterator[_Claim]:
    left, right = _add_panels(figure, "Assumption (28)", "Fitted Q-iteration")
    family = _build_absorbing_family(continuation_probability=0.5)
    checks = {}
    for name, mdp, statement, expected in (
        (
            "Non-terminating",
            _build_absorbing_family()[0],
            "It fails for a tabular MDP with two actions",
            False,
        ),
        ("Terminating", family[0], "It holds once half of the episodes end at each step", True),
    ):
        check = checks[name] = bellman_check(mdp, kernel=_TABULAR_KERNEL, key=key)
        measured = f"Expansion {_format_numbers(check.expansion)}"
        yield _Claim(
            source="Assumption (28)", statement=statement, measured=measured, held=check.holds is expected
        )
    regret_key = jax.random.split(key)[1]
    result = regrets(
        family[0], kernel=_TABULAR_KERNEL, n=[4, 8, 16, 32], key=regret_key, family=family, trials=30
    )
    yield _build_rate_claim(result)
    dispatch.bounds(checks, ax=left).axvline(1, color="black", linestyle="--")
    charts.errors(result, ax=right)


def _reproduce_concentrability(key: Array, figure: Figure) -> Iterator[_Claim]:
    (ax,) = _add_panels(figure, "The response of an MDP, and Proposition 2's bounds")
    mdp = _build_ring_mdp()
    nu = mdp.measure(np.outer(np.arange(mdp.shape[0], 0, -1), [1, 1]))
    eps = _SAMPLE_SIZES**-0.5
    result = worst_case(mdp, nu, kernel=_TABULAR_KERNEL, eps=eps, key=key)
    for p in (1.5, 2):
        bound = concentrability_bound(mdp, nu, kernel=_TABULAR_KERNEL, eps=eps, p=p)
        ax.plot(_SAMPLE_SIZES, bound, "--", label=f"bound, p = {p}")
        ratios = np.asarray(result.lower) / bound
        yield _Claim(
            source="Proposition 2",
            statement=f"The response is at most M n^(1/p - 1) at p = {p}, without the factor 2",
            measured=f"Response over bound: {_format_numbers(ratios)}",
            held=ratios.max() <= 1,
        )
    charts.complexity(result, ax=ax, label="response")


def _reproduce_eigenvalue_bounds(key: Array, figure: Figure) -> Iterator[_Claim]:
    axes = _add_panels(figure, "nu covers the domain", "nu covers half of it")
    grid = np.linspace(0, 1, 101)
    kernel = Laplace(0.3)
    for ax, nu, support in zip(axes, (Measure(grid), Measure(grid[:51])), ("full", "half"), strict=True):
        result = worst_case(Points(grid), nu, kernel=kernel, eps=_SAMPLE_SIZES**-0.5, key=key)
        bounds = eigenvalue_bounds(nu, kernel=kernel, n=_SAMPLE_SIZES, domain=grid)
        lower, upper = np.asarray(result.lower), np.asarray(result.upper)
        yield _Claim(
            source="Proposition 3",
            statement=f"(44), (45) and the corrected (47) bracket the response, with {support} support",
            measured=" below ".join(map(_format_numbers, (bounds.lower, lower, bounds.upper))),
            held=np.all(
                (bounds.any_design <= bounds.lower) & (bounds.lower <= lower) & (upper <= bounds.upper)
            ),
        )
        charts.complexity(bounds, ax=ax, label="(44) to the corrected (47)")
        charts.complexity(result, ax=ax, label="response")

    nu = Measure([0])
    bounds = eigenvalue_bounds(nu, kernel=Delta(), n=100, domain=[0, 1])
    actual = float(response(Measure([1]), nu, kernel=Delta(), eps=0.1).lower)
    yield _Claim(
        source="Proposition 3",
        statement="(47) as printed bounds the response",
        measured=f"Two arms, one sampled: {actual:.3g}, against {bounds.printed:.3g}; "
        f"corrected, {bounds.upper:.3g}",
        held=actual <= float(bounds.printed),
        erratum=True,
    )


def _build_slope_claim(
    source: str, name: str, n: np.ndarray, deltas: np.ndarray, slope: float, ax: Axes
) -> _Claim:
    """Fit and plot the decay of `deltas`, and compare it with the expected `slope`."""
    decay = decay_rate(n, deltas)
    charts.decay(decay, ax=ax, label=name).set_ylabel("Delta")
    return _Claim(
        source=source,
        statement=f"{name}: Delta decays with slope {slope:.4f}",
        measured=f"{decay.slope:.4f} ± {decay.high - decay.slope:.1g}, for n from {n[0]:.0e} to {n[-1]:.0e}",
        held=abs(decay.slope - slope) <= _SLOPE_TOLERANCE,
    )


def _reproduce_power_laws(key: Array, figure: Figure) -> Iterator[_Claim]:
    left, right = _add_panels(figure, "Eigenvalues", "Delta, with slope -(alpha - 1) / (2 alpha)")
    n = np.geomspace(1e4, 1e6, 5)
    for alpha in (1.5, 2, 3):
        kernel = PowerLaw(alpha)
        name = f"alpha = {alpha}"
        charts.spectrum(mercer(kernel, Sphere(2), n=1e3), ax=left, label=name)
        deltas = sphere_complexity(kernel, 2, n**-0.5)
        yield _build_slope_claim("Remark 5", name, n, deltas, -(alpha - 1) / (2 * alpha), right)


def _reproduce_sphere_rates(key: Array, figure: Figure) -> Iterator[_Claim]:
    n = np.geomspace(1e6, 1e9, 7)
    kernels = {"Laplace": Laplace(), "NTK": NTK()}
    source = "Sphere bandit, n^(-1/(2d))"
    for ax, (name, kernel) in zip(_add_panels(figure, *kernels), kernels.items(), strict=True):
        for dim in (2, 3, 4, 5):
            deltas = sphere_complexity(kernel, dim, n**-0.5)
            yield _build_slope_claim(source, f"{name}, d = {dim}", n, deltas, -1 / (2 * dim), ax)
    slope = decay_rate(n, eigenvalue_bounds(Sphere(3), kernel=Laplace(), n=n / 1e3).any_design).slope
    for rate, expected, erratum in (
        ("n^(-1/(d-1)), as printed", -1 / 2, True),
        ("n^(-1/(2(d-1)))", -1 / 4, False),
    ):
        yield _Claim(
            source="Sphere bandit",
            statement=f"The bound (45) decays as {rate}",
            measured=f"Laplace, d = 3: slope {slope:.4f}",
            held=abs(slope - expected) <= _SLOPE_TOLERANCE,
            erratum=erratum,
        )


def _reproduce_sphere_walk(key: Array, figure: Figure) -> Iterator[_Claim]:
    (ax,) = _add_panels(figure, "The greedy policy's response, with delta = 10 / H")
    eps = 0.1
    states = Sphere(3).sample(key, 1000)
    bandit = worst_case(Sphere(3), Measure(states), kernel=Laplace(), eps=eps, key=key)
    bandit_response = float(bandit.lower)
    nu = Measure(np.column_stack([states, np.zeros(len(states))]))
    horizons = 4 ** np.arange(1, 8)
    responses = []
    for horizon in horizons.tolist():
        walk = SphereWalk(3, horizon, 10 / horizon)
        rho = walk.distribution(bandit.rho.points[0], key=key, size=500)
        responses.append(float(response(rho, nu, kernel=walk.kernel, eps=eps).value))
    yield _Claim(
        source="Proposition 4",
        statement="The greedy policy's response increases to the bandit's as H grows and delta shrinks",
        measured=f"{_format_numbers(responses)} for H from 4 to {horizons[-1]:,}; "
        f"the bandit's is {bandit_response:.3g}",
        held=(np.diff(responses) > 0).all()
        and 0.99 * bandit_response <= responses[-1] <= float(bandit.upper),
    )
    ax.plot(horizons, responses, "o-", label="greedy policy")
    ax.axhline(bandit_response, color="black", linestyle="--", label="sphere bandit, same 1,000 points as nu")
    delta = float(sphere_complexity(Laplace(), 3, eps))
    ax.axhline(delta, color="grey", linestyle=":", label="sphere bandit, Delta")
    ax.set(xscale="log", xlabel="horizon H", ylabel="response at n = 100")
    ax.legend()


EXPERIMENTS: dict[str, Callable[[Array, Figure], Iterator[_Claim]]] = {
    "references": _reproduce_closed_forms,
    "environments": _reproduce_environment_returns,
    "proposition1": _reproduce_duality,
    "proposition2": _reproduce_concentrability,
    "proposition3": _reproduce_eigenvalue_bounds,
    "remark5": _reproduce_power_laws,
    "spheres": _reproduce_sphere_rates,
    "proposition4": _reproduce_sphere_walk,
    "theorem1": _reproduce_theorem1,
    "theorem2": _reproduce_theorem2,
    "theorem3": _reproduce_theorem3,
    "theorem4": _reproduce_theorem4,
}
