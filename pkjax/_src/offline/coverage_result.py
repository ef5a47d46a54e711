"""`Coverage`, the result of `coverage`, and the queries that reduce its response."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int, Shaped, UInt32

from pkjax._src.core.dataframes import ColumnNames
from pkjax._src.core.precision import float64_context
from pkjax._src.core.progress import make_progress_bar
from pkjax._src.core.pytree import Pytree, format_array, static
from pkjax._src.core.rows import find_row_indices
from pkjax._src.core.validation import AnyArray, as_positive_int
from pkjax._src.design.greedy_selection import get_max_selection_rounds, select_queries
from pkjax._src.design.working_set import WorkingSet
from pkjax._src.kernels.base import Kernel
from pkjax._src.kernels.gram import Expansion
from pkjax._src.kernels.lengthscales import compute_std_lengthscale
from pkjax._src.learning.q_function import GreedyPolicy
from pkjax._src.learning.query_design import resample_systematic
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.conversion import ActionNames
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.mdp.labels import LogLabels
from pkjax._src.mdp.policies import NetworkPolicy, TablePolicy
from pkjax._src.measures import Measure, make_uniform_weights, merge_duplicate_points
from pkjax._src.offline.collection_policy import (
    ExploringPolicy,
    add_uniform_neighbors,
    compute_effective_counts,
    compute_overlaps,
    design_collection_table,
    loop_unlogged_pairs,
)
from pkjax._src.offline.coverage_problem import CoverageProblem
from pkjax._src.search.families import Listed
from pkjax._src.search.policy_search import Policies
from pkjax._src.search.search_problem import build_float64_problem

_MAX_QUERIES = 10_000_000
_MAX_REPR_RECORDS = 3
# The number of candidate queries that `next_samples` keeps for a simulator.
_SIMULATOR_CANDIDATE_COUNT = 512
# If a policy leaves the log's pairs with a larger probability, its own episodes are collected.
_MAX_UNLOGGED_PROBABILITY = 0.25
# Attributes for `make_collection_policy` that are not fields, so they are neither saved nor pickled.
_TRANSIENT_ATTRIBUTES = "_given_policy", "_cell_model"


def _sample_candidates(rho: Measure, distributions: tuple[Measure, ...]) -> Float[np.ndarray, "n D"]:
    """Sample a quarter of the candidates from `rho`, and the others from all `distributions`."""
    measures = rho, *distributions
    weights = np.concatenate([measure.weights for measure in distributions])
    weights = np.append(rho.weights / rho.weights.sum(), 3 * weights / weights.sum())
    rows = resample_systematic(weights, _SIMULATOR_CANDIDATE_COUNT, np.random.default_rng(0))
    return np.vstack([measure.points for measure in measures])[rows]


def _transpose_columns(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def format_record(record: dict[str, Any]) -> str:
    """Format the state and any action of a record from `Coverage.list_records`."""

    def format_value(value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{label}={format_value(item)}" for label, item in value.items())
        if isinstance(value, list):
            return ", ".join(map(format_value, value))
        return (
            repr(value) if not isinstance(value, float) else f"{value:.3g}" if value % 1 else f"{value:.0f}"
        )

    action = f"; action {format_value(record['action'])}" if "action" in record else ""
    return format_value(record["state"]) + action


class Coverage(Pytree):
    """The largest response to any policy's distribution, or to a given one's, with the log as the design.

    With a given policy, `states`, `actions`, `shares`, `indices` and `visits` have a row for each pair that
    contributes, and in a finite model also for each unlogged pair that the policy takes at any step. If that
    model was estimated from the log, the unlogged pairs come first.

    Attributes:
        value: The response to `rho`.
        lower: A lower bound on the largest response, given `assumptions`.
        upper: An upper bound on the largest response, given `assumptions`.
        level: The probability with which `lower` holds. It is below 1 if `rho` is a simulator's sample.
        eps: The perturbation scale.
        source: The source of the dynamics: "known dynamics", "simulator", "environment" or "log alone".
        assumptions: The conditions of the bounds, as sentences.
        policy: The policy with the largest response that the search found. A given policy is stored as its
            table in a finite model. In a simulator it is None unless it is one of pkjax's policy classes.
        step: The step at which it has that response.
        rho: Its state-action distribution at that step.
        witness: The function that attains the response.
        states: The observations `[k, d]` that contribute to the response, in descending order of `shares`.
        actions: With a given policy, the action at each of them, `[k]` or `[k, a]`. Otherwise None.
        shares: Their fractions of the response, `[k]`.
        indices: Their indices `[k]` in a finite model; None for a simulator.
        visits: The number of rows of the log in each of them, `[k]`. Without a given policy, None for a
            simulator.
        column_names: The log's names for the columns of `states`, or None.
        action_names: The log's names for the action indices, or None.
        environment_steps: The number of steps taken in an environment, or None for the other sources.

    Example:
        >>> log = pk.Transitions([0] * 100, [0] * 96 + [1] * 4, [0] * 100, [0] * 100, [True] * 100)
        >>> result = pk.coverage(log, horizon=1)
        >>> result.states.shape, result.shares.round(3).tolist()
        ((1, 1), [1.0])
    """

    _: dataclasses.KW_ONLY
    value: np.float64
    lower: np.float64
    upper: np.float64
    level: Float[AnyArray, ""] | np.float64
    eps: np.float64
    source: str = static()
    assumptions: tuple[str, ...] = static()
    policy: TablePolicy | NetworkPolicy | GreedyPolicy | None
    step: int = static()
    rho: Measure
    witness: Expansion
    states: Float[np.ndarray, "k d"]
    actions: Shaped[np.ndarray, "k *a"] | None = None
    shares: Float[np.ndarray, " k"]
    indices: Int[np.ndarray, " k"] | None
    visits: Int[np.ndarray, " k"] | None
    _problem: CoverageProblem
    _key: UInt32[np.ndarray, " 2"]
    column_names: ColumnNames = static(default=None)
    action_names: ActionNames = static(default=None)
    environment_steps: int | None = static(default=None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _TRANSIENT_ATTRIBUTES}

    def _with_names(self, log: Transitions) -> "Coverage":
        # A log may hold the indices of a model's states, in place of their features.
        has_same_columns = log.observations.shape[1] == self.states.shape[1]
        return self._replace(
            column_names=log.column_names if has_same_columns else None, action_names=log.action_names
        )

    @property
    def kernel(self) -> Kernel:
        """The kernel, as given or as selected."""
        return self._problem.base_kernel

    @property
    def model(self) -> FiniteMDP | None:
        """The finite MDP that was searched, as given or as estimated; None for a simulator."""
        return self._problem.family if isinstance(self._problem.family, FiniteMDP) else None

    def list_records(self, count: int | None = None) -> list[dict[str, Any]]:
        """List the contributing states or pairs, with the log's column labels, categories and action names.

        Args:
            count: The maximum number of records. The default is all.

        Returns:
            A dict for each row of `states`, with the keys `state` and `share`, and `action` and `visits`
            unless those attributes are None. With `column_names`, `state` maps each original column to its
            value. `pandas.json_normalize` converts the list to a table.

        Example:
            >>> import pandas as pd
            >>> wards = pd.DataFrame({"ward": ["icu"] * 4})
            >>> log = pk.Transitions(wards, ["wait"] * 3 + ["treat"], [0] * 4, wards, [True] * 4)
            >>> pk.coverage(log, policy=lambda row: "treat", horizon=1).list_records()
            [{'state': {'ward': 'icu'}, 'action': 'treat', 'share': 1.0, 'visits': 1}]
        """
        rows = slice(None if count is None else as_positive_int(count, "count"))
        arrays = {"state": self.states, "action": self.actions, "share": self.shares, "visits": self.visits}
        fields = {name: array[rows].tolist() for name, array in arrays.items() if array is not None}
        if self.column_names:
            columns = LogLabels(self.column_names, None, self.states).decode_columns(self.states[rows])
            fields["state"] = _transpose_columns(
                {label: values.tolist() for label, values in columns.items()}
            )
        if self.action_names and "action" in fields:
            name_by_index = dict(enumerate(self.action_names))
            fields["action"] = [name_by_index.get(index, index) for index in fields["action"]]
        return _transpose_columns(fields)

    def next_samples(self, m: int, *, progress: bool = False) -> Float[np.ndarray, "m d+k"]:
        """Greedily select the queries that most reduce the largest response, of the given policy if any.

        Args:
            m: The number of queries.
            progress: Whether to show a progress bar.

        Returns:
            Pairs `[m, d + k]`, each an observation followed by an action. A pair may be repeated.

        Raises:
            ValueError: If `m` is not from 1 to 10,000,000, or this result searched a simulator's policies
                and was loaded from a file.
        """
        problem = self._problem
        family, nu = problem.family, problem.nu
        if (m := as_positive_int(m, "m")) > _MAX_QUERIES:
            raise ValueError(f"m must be at most {_MAX_QUERIES:,}; got {m:,}")
        searched = family if problem.distributions is None else Listed(problem.distributions)
        if searched is None:
            raise ValueError("next_samples needs the simulator, which is not saved; run pk.coverage again")
        slot_count = _SIMULATOR_CANDIDATE_COUNT if isinstance(family, Policies) else 0
        if isinstance(family, FiniteMDP):
            candidates = family.points
        elif problem.distributions is not None:
            candidates = _sample_candidates(self.rho, problem.distributions)
        else:
            # Placeholders, which the selection replaces.
            candidates = np.resize(nu.points, (slot_count, nu.points.shape[1]))
        nu = nu._replace(
            points=np.vstack([nu.points, candidates]), weights=np.pad(nu.weights, (0, len(candidates)))
        )
        nu = nu if slot_count else merge_duplicate_points(nu)[0]
        search_problem = build_float64_problem(
            (searched,), problem.kernel, nu.points, problem.steps, together=bool(slot_count)
        )
        working_set_key, key = jax.random.split(jax.random.wrap_key_data(self._key))  # type: ignore[arg-type]
        with (
            float64_context(),
            make_progress_bar("choosing queries", get_max_selection_rounds(slot_count), progress) as bar,
        ):
            working_set = WorkingSet(search_problem, float(self.eps), working_set_key)
            rows = select_queries(
                working_set, nu.weights, 1 / problem.row_count, m, slot_count, key, bar.update
            )
        return problem.decode_actions(np.asarray(working_set.blocks.points)[rows].astype(nu.points.dtype))

    def _design_table(
        self,
        mdp: FiniteMDP,
        points: AnyArray,
        row_count: int,
        target_table: AnyArray | None,
        *,
        has_cells: bool,
    ) -> Float[np.ndarray, "H S A"]:
        counts = compute_effective_counts(self._problem, points, self.eps).reshape(mdp.shape)
        overlaps = compute_overlaps(self._problem.kernel, points, has_cells=has_cells)
        return design_collection_table(
            mdp, counts, overlaps, row_count, target_table, self.source != "known dynamics"
        )

    def make_collection_policy(self, rows: int | None = None) -> Any:
        """Build a policy whose episodes in the real environment fill the worst gaps of the log.

        With a finite model, or after a search in an environment, it is a `TablePolicy` that divides its
        episodes among the gaps. After a search in a simulator it follows `policy` to `step`, and then
        explores. A given policy is returned itself if it was sampled, or often leaves an estimated model.

        Args:
            rows: The approximate number of rows that will be collected. With fewer, the policy concentrates
                on the worst gap. The default is the length of the log.

        Returns:
            A stochastic policy for `pk.envs.collect`. To call its `act` directly, pass a key.

        Raises:
            ValueError: If the given policy is needed, and was not saved with this result.

        Example:
            >>> log = pk.Transitions([0] * 100, [0] * 96 + [1] * 4, [0] * 100, [0] * 100, [True] * 100)
            >>> policy = pk.coverage(log, horizon=1).make_collection_policy(rows=50)
            >>> int(policy.act(0, 0))
            1
        """
        problem, mdp, policy = self._problem, self.model, self.policy
        row_count = problem.row_count if rows is None else as_positive_int(rows, "rows")
        given_policy = vars(self).get("_given_policy")
        if (cells := vars(self).get("_cell_model")) is not None:
            assert isinstance(policy, TablePolicy)
            mdp = cells.make_mdp(policy.horizon)
            table = self._design_table(mdp, cells.points, row_count, None, has_cells=not cells.is_exact)
            return cells.make_policy(table)
        if mdp is None:
            if self.actions is None and isinstance(policy, NetworkPolicy):
                return ExploringPolicy(policy)
            if given_policy is None and policy is None:
                raise ValueError(
                    "make_collection_policy needs the policy, which is not saved; run pk.coverage again"
                )
            return policy if given_policy is None else given_policy
        assert isinstance(policy, TablePolicy)
        target_table = None if self.actions is None else policy.table
        if self.source != "log alone":
            table = self._design_table(mdp, mdp.points, row_count, target_table, has_cells=False)
            return policy._replace(table=table)
        if target_table is not None:
            is_unlogged = np.asarray(problem.nu.weights).reshape(mdp.shape) == 0
            unlogged_probability = (mdp.compute_float64_occupancy(target_table) * is_unlogged).sum()
            if given_policy is not None and unlogged_probability > _MAX_UNLOGGED_PROBABILITY:
                return given_policy
            weights = make_uniform_weights(mdp.shape[0])
            policy = policy._replace(scales=compute_std_lengthscale(np.asarray(mdp.features, float), weights))
        # In a model of cells, the log has other observations than the model's states.
        observations = np.asarray(problem.nu.points)[:, :-1]
        is_exact = (
            policy.actions is None and find_row_indices(observations, np.asarray(mdp.features)) is not None
        )
        mdp = loop_unlogged_pairs(mdp, problem.nu) if is_exact else mdp
        table = self._design_table(mdp, mdp.points, row_count, target_table, has_cells=not is_exact)
        policy = policy._replace(table=table)
        return add_uniform_neighbors(policy) if is_exact else policy

    def __repr__(self) -> str:
        level = f", level={self.level:g}" if self.level < 1 else ""
        steps = "" if self.environment_steps is None else f", environment_steps={self.environment_steps}"
        top = ""
        if self.column_names or self.action_names:
            records = self.list_records(_MAX_REPR_RECORDS)
            labels = (f"({format_record(record)}): {record['share']:.0%}" for record in records)
            top = f", top=[{', '.join(labels)}]"
        return (
            f"Coverage(lower={format_array(self.lower)}, upper={format_array(self.upper)}{level}, "
            f"step={self.step}{top}, source={self.source!r}{steps}, assumptions={self.assumptions})"
        )
