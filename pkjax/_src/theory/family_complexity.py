"""Complexity of a finite family of MDPs with unknown transitions (Definition 3)."""

import dataclasses
from collections.abc import Iterable

import jax
import numpy as np
from jaxtyping import Array, Float

from pkjax._src.core.pytree import Pytree, format_array, static
from pkjax._src.core.validation import as_key, as_nonempty_list, as_positive, as_positive_int, check_concrete
from pkjax._src.design.complexity import Complexity, compute_quick_complexity
from pkjax._src.kernels.base import KernelLike
from pkjax._src.learning.adaptive_sampling import QueryDistribution, Sampler
from pkjax._src.mdp.finite_mdp import FiniteMDP, as_finite_mdp
from pkjax._src.mdp.oracle import Oracle
from pkjax._src.measures import Measure
from pkjax._src.search.families import Union
from pkjax._src.search.worst_case import WorstCase, worst_case
from pkjax._src.theory.samplers import FixedDesign, FixedSampler, ProbingSampler, plan_probes

_MAX_MEMBERS = 64

MDPFamily = FiniteMDP | Union | Iterable[FiniteMDP]


def validate_members(mdps: MDPFamily) -> list[FiniteMDP]:
    """Return the MDPs as a list, and check that they have the same pairs and horizon."""
    items = mdps.families if isinstance(mdps, Union) else [mdps] if isinstance(mdps, FiniteMDP) else mdps
    members = [as_finite_mdp(mdp, f"mdps[{i}]") for i, mdp in enumerate(as_nonempty_list(items, "mdps"))]
    check_concrete("mdps", members)
    if len(members) > _MAX_MEMBERS:
        raise ValueError(f"mdps must have at most {_MAX_MEMBERS} members; got {len(members)}")
    for i, mdp in enumerate(members):
        if mdp.horizon != members[0].horizon or not np.array_equal(mdp.points, members[0].points):
            detail = ", with other features" if str(mdp) == str(members[0]) else ""
            raise ValueError(
                f"mdps must share their states, features, actions and horizon, but mdps[{i}] is {mdp} and "
                f"mdps[0] is {members[0]}{detail}"
            )
    return members


def convert_to_sampler(plan: Sampler | FixedDesign) -> Sampler:
    return plan if isinstance(plan, Sampler) else FixedSampler(plan)


def compute_eps(n: int, radius: float, noise: float) -> float:
    """Return eps = noise / (radius * sqrt(n)), for `n` queries."""
    check_concrete("radius and noise", radius, noise)
    noise_ratio = float(as_positive(noise, "noise")) / float(as_positive(radius, "radius"))
    return noise_ratio / as_positive_int(n, "n") ** 0.5


def create_zero_reward_oracle(mdp: FiniteMDP, key: Array) -> Oracle:
    return Oracle(mdp._replace(rewards=np.zeros(mdp.shape)).simulator(noise=0), key)


def compute_query_distribution(
    sampler: Sampler, mdp: FiniteMDP, n: int, key: Array, runs: int
) -> QueryDistribution:
    """Return the mean distribution of `n` queries: derived, or else estimated from `runs` runs."""
    if sampler.n not in (None, n):
        raise ValueError(f"n must be the length of the sampler's run, {sampler.n}; got {n}")
    if (distribution := sampler.compute_distribution(mdp, n)) is not None:
        return distribution
    oracle = create_zero_reward_oracle(mdp, key)
    histories = [
        sampler.collect_history(oracle, n, answered=False) for _ in range(as_positive_int(runs, "runs"))
    ]
    pairs = np.concatenate([history.states * mdp.shape[1] + history.actions for history in histories])
    frequencies = np.bincount(pairs, minlength=len(mdp.points)) / len(pairs)
    return QueryDistribution(frequencies, frequencies, is_proved=False)


def compute_weighted_worst_case(
    mdp: FiniteMDP,
    weights: Float[np.ndarray, "pairs"],
    kernel: KernelLike,
    eps: float,
    key: Array,
) -> WorstCase:
    """Run `worst_case` under unnormalized `weights`, which equals normalizing them and rescaling `eps`."""
    nu = Measure(mdp.points, weights)
    return worst_case(mdp, nu, kernel=kernel, eps=eps / weights.sum() ** 0.5, key=key)


class SamplerResponse(Pytree):
    """The largest response of any member under the distribution of a sampler's queries, as in eq. (14).

    Attributes:
        lower: A lower bound on that response.
        upper: An upper bound on it.
        proved: If False, the distribution was estimated from runs of the sampler, and both are estimates.
        member: The index of the member that attains `lower`.

    Example:
        >>> arms = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 1, rewards=[[0.0, 0.9]])
        >>> key = jax.random.key(0)
        >>> result = pk.theory.sampler_response(arms, None, kernel=pk.kernels.Delta(), n=200, key=key)
        >>> round(float(result.lower), 4), bool(result.proved)
        (0.1, True)
    """

    _: dataclasses.KW_ONLY
    lower: np.floating
    upper: np.floating
    proved: bool = static()
    member: np.integer


def sampler_response(
    mdps: MDPFamily,
    sampler: Sampler | FixedDesign,
    *,
    kernel: KernelLike,
    n: int,
    key: Array,
    radius: float = 1.0,
    noise: float = 1.0,
    runs: int = 50,
) -> SamplerResponse:
    """Bound the largest response of any of these MDPs under `n` queries of a sampler, eq. (14).

    Args:
        mdps: One `FiniteMDP`, or up to 64 with the same states, features, actions and horizon.
        sampler: A sampler, or a design as `FixedSampler` takes it.
        kernel: A kernel on state-action pairs.
        n: The total number of queries. The response is taken at `eps = noise / (radius * sqrt(n))`.
        key: A JAX random key.
        radius: The largest norm of a step's reward.
        noise: The standard deviation of the reward noise.
        runs: The runs on each member from which an `AdaptiveSampler`'s distribution is estimated.

    Returns:
        Bounds on the response.

    Raises:
        ValueError: If the members are incompatible, or `n` differs from the sampler's own `n`.

    Example:
        >>> arms = pk.FiniteMDP([[[1.0]] * 4], [1.0], 1)
        >>> result = sampler_response(arms, None, kernel=pk.kernels.Delta(), n=100, key=jax.random.key(0))
        >>> round(float(result.upper), 4)
        0.2
    """
    members = validate_members(mdps)
    sampler = convert_to_sampler(sampler)
    eps = compute_eps(n, radius, noise)
    sampler_key, search_key = jax.random.split(as_key(key))
    lower_bounds, upper_bounds = [], []
    is_proved = True
    for mdp in members:
        distribution = compute_query_distribution(sampler, mdp, n, sampler_key, runs)
        # The response decreases as weights increase, so the upper weights give the lower bound.
        result = compute_weighted_worst_case(mdp, distribution.upper, kernel, eps, search_key)
        lower_bounds.append(result.lower)
        if not np.array_equal(distribution.lower, distribution.upper):
            # All-zero weights can't be normalized. Negligible ones also give the response without data.
            weights = distribution.lower if distribution.lower.any() else 1e-30 * distribution.upper
            result = compute_weighted_worst_case(mdp, weights, kernel, eps, search_key)
        upper_bounds.append(result.upper)
        is_proved &= distribution.is_proved
    return SamplerResponse(
        lower=np.max(lower_bounds),
        upper=np.max(upper_bounds),
        proved=is_proved,
        member=np.argmax(lower_bounds),
    )


class FamilyComplexity(Pytree):
    """Bounds on Delta of Definition 3, as `pk.theory.complexity` returns them.

    Attributes:
        lower: A lower bound on Delta.
        upper: An upper bound on Delta.
        n: The total number of queries.
        design: The `Measure` or sampler that attains `upper`. `fitted_q` takes either as its `design`.
        members: Delta of each member, with its transitions known.
        fixed: Delta with one fixed design for all members.
        probing: The sampler that first identifies the member by probing.
        probing_upper: An upper bound on its response, infinite if it can't distinguish the members.
        radius: The reward norm from which eps was computed. None if a file did not record it.

    Example:
        >>> family = [pk.FiniteMDP(np.eye(5)[np.full((5, 1), s)], np.eye(5)[0], 2) for s in range(1, 5)]
        >>> c = pk.theory.complexity(family, kernel=pk.kernels.Delta(), n=100, key=jax.random.key(0))
        >>> len(c.members), bool(c.upper < c.fixed.lower)
        (4, True)
    """

    _: dataclasses.KW_ONLY
    lower: np.float64
    upper: np.float64
    n: int = static()
    design: Measure | Sampler
    members: tuple[Complexity, ...]
    fixed: Complexity
    probing: ProbingSampler
    probing_upper: np.float64
    radius: np.float64 | None = None

    def __repr__(self) -> str:
        design = "fixed" if isinstance(self.design, Measure) else self.design
        bounds = f"lower={format_array(self.lower)}, upper={format_array(self.upper)}"
        radius = "" if self.radius in (None, 1) else f", radius={format_array(self.radius)}"
        return f"FamilyComplexity({bounds}, n={self.n}{radius}, design={design})"


def complexity(
    mdps: MDPFamily,
    *,
    kernel: KernelLike,
    n: int,
    key: Array,
    radius: float = 1.0,
    noise: float = 1.0,
    samplers: Iterable[Sampler] = (),
) -> FamilyComplexity:
    """Bound Delta of Definition 3, where the true MDP is an unknown member of `mdps`.

    The upper bound is the best of one fixed design, a `ProbingSampler` and `samplers`.

    Args:
        mdps: Up to 64 `FiniteMDP` instances with the same states, features, actions and horizon.
        kernel: A kernel on state-action pairs.
        n: The total number of queries. Delta is taken at `eps = noise / (radius * sqrt(n))`.
        key: A JAX random key.
        radius: The largest norm of a step's reward.
        noise: The standard deviation of the reward noise.
        samplers: Additional candidates. Those whose distribution can only be estimated are skipped.

    Returns:
        Bounds on Delta, and the design that attains the upper bound.

    Raises:
        ValueError: If the members are incompatible or too many.

    Example:
        >>> family = [pk.FiniteMDP(np.eye(5)[np.full((5, 1), s)], np.eye(5)[0], 2) for s in range(1, 5)]
        >>> result = complexity(family, kernel=pk.kernels.Delta(), n=100, key=jax.random.key(0))
        >>> [round(float(x), 2) for x in (result.lower, result.upper, result.fixed.lower)]
        [0.14, 0.14, 0.22]
    """
    members = validate_members(mdps)
    eps = compute_eps(n, radius, noise)
    samplers = list(samplers)
    member_results = [compute_quick_complexity(mdp, kernel=kernel, eps=eps, key=key) for mdp in members]
    # Members with equal dynamics can't be distinguished, and have the same design.
    dynamics = [(mdp.transitions.tobytes(), mdp.initial.tobytes()) for mdp in members]
    unique_indices = sorted(set(map(dynamics.index, dynamics)))
    members = [members[i] for i in unique_indices]
    results = [member_results[i] for i in unique_indices]
    fixed = results[0]
    if len(members) > 1:
        fixed = compute_quick_complexity(Union(members), kernel=kernel, eps=eps, key=key)
    upper_bounds = np.array([float(result.upper) for result in results])
    designs = np.stack([result.design.weights for result in results])
    probing, probing_upper = plan_probes(members, upper_bounds, designs, n)

    candidates: list[tuple[float, Measure | Sampler]] = [
        (float(fixed.upper), fixed.design),
        (probing_upper, probing),
    ]
    for sampler in samplers:
        if all(convert_to_sampler(sampler).compute_distribution(mdp, n) is not None for mdp in members):
            bounds = sampler_response(
                members, sampler, kernel=kernel, n=n, key=key, radius=radius, noise=noise
            )
            candidates.append((float(bounds.upper) if bounds.proved else np.inf, sampler))
    upper, design = min(candidates, key=lambda candidate: candidate[0])
    return FamilyComplexity(
        lower=np.float64(max(float(result.lower) for result in member_results)),
        upper=np.float64(upper),
        n=n,
        design=design,
        members=tuple(member_results),
        fixed=fixed,
        probing=probing,
        probing_upper=np.float64(probing_upper),
        radius=np.float64(radius),
    )
