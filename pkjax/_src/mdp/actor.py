"""Run any kind of policy on the host: a table, an object with `act`, or a function of observations."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from pkjax._src.core.dataframes import check_labels_sorted, get_column_names
from pkjax._src.core.precision import get_working_dtype
from pkjax._src.core.pytree import Pytree
from pkjax._src.core.validation import AnyArray, as_float_array, draw_key, get_array_namespace, is_traced
from pkjax._src.domains import Box
from pkjax._src.mdp.conversion import ActionSpace, get_action_dim, validate_actions, validate_probabilities
from pkjax._src.mdp.labels import ActionNameError, Decoder, LogLabels
from pkjax._src.mdp.oracle import Oracle
from pkjax._src.mdp.policies import NetworkPolicy, TablePolicy, align_table, find_table_rows
from pkjax._src.mdp.simulator import FiniteSimulator

# The number of observations at which two calls are compared at each step, to detect a stochastic policy.
_STOCHASTICITY_SAMPLE_SIZE = 1024
# The minimum number of rows in a comparison of encodings, so that random outputs are unlikely to agree.
_MIN_PROBE_COUNT = 64
_POLICY_KINDS_TEXT = (
    "a table of probabilities, an object with .act(step, observations, key), "
    "or a function of the observations"
)

# Observations, or state indices [n, 1] if the states are enumerated.
_Observations = Shaped[np.ndarray, "n d"]
# One way of observing the enumerated states: their features or their indices.
_Encoding = Shaped[AnyArray, "S d"]
# Actions, or probabilities [n, A] of discrete actions.
_Outputs = Shaped[AnyArray, "n k"]


def is_table(policy: Any) -> bool:
    # A DataFrame has an attribute for each column, and an action may be named "act".
    has_act = hasattr(policy, "act") and not hasattr(policy, "iloc")
    return isinstance(policy, TablePolicy) or not (has_act or callable(policy))


def _bind_arguments(policy: Any) -> tuple[Callable[[int, AnyArray, Array | None], Any], bool]:
    """Return `policy` as a function of `(step, observations, key)`, and whether it accepts the key."""
    has_act = hasattr(policy, "act")
    function = policy.act if has_act else policy
    names = ["step", "observations"] if has_act else ["observations"]

    def can_bind(*args: Any, **kwargs: Any) -> bool:
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    try:
        signature = inspect.signature(function)
    except ValueError:
        # Built-in functions and ufuncs have no signature.
        signature = inspect.signature((lambda step, observations: 0) if has_act else (lambda observations: 0))
    if "key" in signature.parameters and can_bind(*names, key=None):
        return lambda *args: function(*args[-1 - len(names) : -1], key=args[-1]), True
    if has_act and can_bind(*names, None):
        return function, True
    if can_bind(*names):
        return lambda *args: function(*args[-1 - len(names) : -1]), False
    raise TypeError(
        f"policy must be {_POLICY_KINDS_TEXT}; got {'.act' if has_act else 'a function of '}{signature}"
    )


def _select_encoding(encodings: Sequence[_Encoding], observes: str) -> Sequence[_Encoding]:
    """Return the encoding that `policy.observes` names, if there is a choice. Only indices are integers."""
    if observes not in ("features", "indices"):
        raise ValueError(f'policy.observes must be "features" or "indices"; got {observes!r}')
    matches = [encoding for encoding in encodings if (encoding.dtype.kind == "i") == (observes == "indices")]
    return matches or encodings


class Actor:
    """A policy in an environment with the action space `space`. All randomness comes from `rng`.

    If the states are enumerated, `encodings` holds one array [S, d] for each way of observing them, in order
    of preference. The methods then take state indices [n, 1] in place of observations [n, d].

    With `labels`, the policy may use the log's column, category and action names. The methods still take
    numeric observations and return action indices.
    """

    def __init__(
        self,
        policy: Any,
        space: ActionSpace | None,
        rng: np.random.Generator,
        encodings: Sequence[_Encoding] = (),
        labels: LogLabels | None = None,
    ) -> None:
        self.policy = policy
        self.space = space
        self._rng = rng
        self._encodings = encodings
        self._labels = labels
        self.horizon: int | None = getattr(policy, "horizon", None)
        self.table: Float[AnyArray, "*H S A"] | None = None
        self._column_order: list[int] | None = None
        if is_table(policy):
            self._set_table()
            return
        self._function, accepts_key = _bind_arguments(policy)
        # `GreedyPolicy` is deterministic, and evaluates all steps in one call.
        self._is_greedy = hasattr(policy, "act_all_steps")
        self._needs_key = accepts_key and not self._is_greedy
        if isinstance(feature_count := getattr(policy, "features", None), int):
            matches = [encoding for encoding in encodings if encoding.shape[1] == feature_count]
            encodings = matches[:1] or encodings
        if (observes := getattr(policy, "observes", None)) is not None:
            encodings = _select_encoding(encodings, observes)
        self._is_encoding_unknown = len(encodings) > 1 and not isinstance(policy, Pytree)
        # An encoding, the argument's ndim (2 for a batch, 1 for a row, 0 for a scalar), and any decoder to
        # named columns. The first call keeps the first convention that raises no error.
        ndims = (2,) if isinstance(policy, Pytree) else (2, 1, 0)
        candidates: Sequence[_Encoding | None] = encodings or (None,)
        self._conventions: list[tuple[_Encoding | None, int, Decoder | None]] = [
            (encoding, ndim, None) for ndim in ndims for encoding in candidates
        ]
        if labels is not None:
            labels.check_policy_categories(policy)
            self._conventions += [
                (encoding, 2 if is_batch else 1, decode)
                for decode, is_batch in labels.list_decoders()
                for encoding in candidates
            ]

    def _set_table(self) -> None:
        policy = self.policy
        if not isinstance(policy, TablePolicy):
            policy, states = (policy, None) if self._labels is None else self._labels.encode_table(policy)
            check_labels_sorted(policy, "policy")
            try:
                table = as_float_array(getattr(policy, "table", policy), "policy")
            except TypeError as error:
                raise TypeError(
                    f"policy must be {_POLICY_KINDS_TEXT}; got {type(policy).__name__}"
                ) from error
            if table.ndim not in (2, 3):
                raise ValueError(f"policy must have shape [S, A] or [H, S, A]; got {table.shape}")
            if states is not None and self._encodings:
                table = table[find_table_rows(TablePolicy(table, states), np.asarray(self._encodings[0]))]
                states = None
            states = getattr(policy, "features", states)
            if states is None and self._labels is not None and not self._encodings:
                states = self._labels.get_category_states(table.shape[-2])
            indices = np.arange(table.shape[-2])[:, None]
            policy = self.policy = TablePolicy(table, indices if states is None else states)
        self.table = align_table(policy, self._encodings, self.space)
        self.horizon = len(self.table) if self.table.ndim == 3 else None
        self._cdfs: dict[int, Float[AnyArray, "S A"]] = {}

    def check_horizon(self, horizon: int) -> None:
        """Raise if the policy has fewer steps. A discounted one is replaced by its stationary form."""
        if self.horizon is not None and horizon > self.horizon:
            if isinstance(self.policy, Pytree) and getattr(self.policy, "is_discounted", False):
                policy = cast(Any, self.policy).make_stationary()
                return vars(self).update(
                    vars(Actor(policy, self.space, self._rng, self._encodings, self._labels))
                )
            raise ValueError(
                f"horizon is {horizon}, but the policy has only {self.horizon} steps; pass horizon="
            )

    def match_columns(self, get_observation: Callable[[], Any]) -> None:
        """If observations are mappings and the policy has their keys as column names, match them by name."""
        if (names := get_column_names(self.policy)) and isinstance(observation := get_observation(), Mapping):
            keys = sorted(observation)
            self._column_order = [keys.index(name) for name in names] if keys == sorted(names) else None

    def _validate_states(self, observations: _Observations) -> Int[np.ndarray, " n"]:
        """Return the state indices in `observations` [n, 1]."""
        states = observations[:, 0].astype(np.intp)
        state_count = len(self._encodings[0])
        # The fast path of a sequential rollout.
        if observations.shape == (1, 1) and observations.item() in range(state_count):
            return states
        if observations.shape[1] != 1 or (states % state_count != observations[:, 0]).any():
            raise ValueError(f"observations must be state indices from 0 to {state_count - 1}")
        return states

    def _find_rows(self, observations: _Observations) -> Int[np.ndarray, " n"]:
        if self._encodings:
            return self._validate_states(observations)
        try:
            return find_table_rows(self.policy, observations)
        except ValueError as error:
            if self._labels and (state := self._labels.find_absent_state(observations, self.policy.features)):
                raise ValueError(f"policy has no row for the state {state}; {error}") from None
            raise

    def get_step_probabilities(self, step: int, observations: _Observations) -> Float[AnyArray, "n A"]:
        """Return a table's probabilities at `step`."""
        assert self.table is not None
        table = self.table[step] if self.table.ndim == 3 else self.table
        return validate_probabilities(table[self._find_rows(observations)], "policy, at the observed states,")

    def _sample_table(self, step: int, rows: Int[np.ndarray, " n"]) -> Shaped[np.ndarray, "n k"]:
        assert self.table is not None
        step = 0 if self.horizon is None else step
        if (cdfs := self._cdfs.get(step)) is None:
            table = self.table if self.horizon is None else self.table[step]
            # A row of zeros, for a state that is never reached, stays zero.
            cdfs = validate_probabilities(table, "policy", 1.0 * table.any(1)).cumsum(1)
            self._cdfs[step] = cdfs
        is_above = cdfs[rows] > self._rng.random((len(rows), 1))
        if np.count_nonzero(is_above[:, -1]) < len(rows):
            state = rows[is_above[:, -1].argmin()]
            raise ValueError(f"policy gives every action probability 0 in state {state}")
        columns = np.argmax(is_above, 1)
        if isinstance(self.space, Box):
            return np.asarray(self.policy.actions[columns], get_working_dtype(self.policy.actions))
        return columns[:, None]

    def _encode_observations(self, encoding: _Encoding | None, observations: _Observations) -> AnyArray:
        if encoding is not None:
            return encoding[self._validate_states(observations)]
        return observations if self._column_order is None else observations[:, self._column_order]

    def _call_policy(
        self,
        step: int,
        observations: AnyArray,
        ndim: int,
        rng: np.random.Generator | None = None,
        decode: Decoder | None = None,
    ) -> _Outputs:
        """Return the policy's outputs [n, k]. `rng` replaces the actor's own as the source of keys."""

        def call_function(argument: Any) -> Any:
            key = draw_key(rng or self._rng) if self._needs_key else None
            # The copy protects the caller's array from in-place updates.
            return self._function(step, argument.copy() if decode is None else argument, key)

        def convert_outputs(outputs: Any, row_count: int = len(observations)) -> AnyArray:
            outputs = outputs if self._labels is None else self._labels.encode_outputs(outputs, row_count)
            return as_float_array(outputs, "the policy's actions")

        def call_on_row(argument: Any) -> Any:
            # Scalars are immutable, so they can be converted together, which is much faster.
            output = call_function(argument)
            return output if isinstance(output, str | int) else convert_outputs(output, 1)

        arguments = observations if decode is None else decode(observations)
        if ndim == 2:
            outputs = convert_outputs(call_function(arguments))
        else:
            rows = list(map(call_on_row, arguments if ndim else arguments.squeeze(1)))
            is_array = not any(isinstance(row, str | int) for row in rows)
            outputs = get_array_namespace(rows).stack(rows) if is_array else convert_outputs(rows)
        if outputs.shape[:1] != observations.shape[:1]:
            raise ValueError(
                f"policy must give an action for each of {len(observations)} observations; "
                f"got shape {outputs.shape}"
            )
        outputs = outputs.reshape(len(observations), -1)
        if (space := self.space) is None or outputs.shape[1] == get_action_dim(space):
            return outputs
        if isinstance(space, Box) or outputs.shape[1] != space:
            alternative = "" if isinstance(space, Box) else f", or be {space} probabilities"
            raise ValueError(
                f"the policy's actions must have {get_action_dim(space)} column(s){alternative}; "
                f"got {outputs.shape[1]}"
            )
        return outputs

    def _check_rows_independent(
        self, observations: AnyArray, outputs: _Outputs, decode: Decoder | None
    ) -> None:
        """Raise if a function of one observation mixes the rows of a batch, as `x / norm(x)` does."""
        last_output = self._call_policy(0, observations[-1:], 2, decode=decode)
        if not np.allclose(last_output, outputs[-1:], 1e-3, 1e-5 * np.abs(outputs).max()) and np.array_equal(
            outputs, self._call_policy(0, observations, 2, decode=decode)
        ):
            raise ValueError("policy gives an action that depends on the other observations in the batch")

    def _takes_indices(self, step: int, features: _Encoding, ndim: int) -> bool:
        """Return whether a policy that accepted `features` [S, d] reads their first column as a state index.

        Raise `ValueError` if its outputs are consistent with both interpretations.
        """
        state_count = len(features)
        if is_traced(features) or np.array_equal(features[:, 0], np.arange(state_count)):
            return False
        states = np.arange(max(state_count, _MIN_PROBE_COUNT)) % state_count
        indices = states[:, None]
        features = np.asarray(features)[states]

        def probe_policy(observations: _Observations) -> Any:
            """Return the outputs for fixed keys, or None if the policy raises."""
            try:
                return np.asarray(self._call_policy(step, observations, ndim, np.random.default_rng(0)))
            except Exception:
                return None

        def matches_indices(observations: _Observations) -> bool:
            return np.array_equal(probe_policy(observations), outputs)

        if (outputs := probe_policy(indices)) is None:
            return False
        max_feature = features[:, 0].max()
        # Past its end, a table of S rows raises, or in JAX repeats its last row. Negative indices wrap.
        is_lookup = probe_policy(np.full_like(indices, state_count)) is None or (
            matches_indices(indices - state_count) and not matches_indices(indices + state_count)
        )
        if is_lookup:
            is_ambiguous = max_feature == state_count - 1 and not matches_indices(features)
        else:
            is_ambiguous = (
                len(np.unique(outputs[states > max_feature], axis=0)) > 1
                and matches_indices(indices)
                and np.array_equal(probe_policy(features), probe_policy(features[:, :1].astype(int)))
            )
        if is_ambiguous:
            raise ValueError(
                "policy is ambiguous: it accepts both the states' features and their indices, and gives "
                "different actions for them. Pass its table of probabilities [S, A], or set policy.observes "
                'to "features" or "indices"'
            )
        return is_lookup

    def compute_outputs(self, step: int, observations: _Observations) -> _Outputs:
        """Call the policy with the first calling convention that it accepts."""
        errors: list[Exception] = []
        for encoding, ndim, decode in self._conventions:
            try:
                encoded = self._encode_observations(encoding, observations)
                outputs = self._call_policy(step, encoded, ndim, decode=decode)
                is_function = not (hasattr(self.policy, "act") or self._needs_key or is_traced(outputs))
                if is_function and ndim == 2 and len(self._conventions) > 1 and len(encoded) > 1:
                    self._check_rows_independent(encoded, outputs, decode)
            except Exception as error:
                if isinstance(error, ActionNameError):
                    raise
                if decode is not None and errors and not hasattr(errors[0], "__notes__"):
                    errors[0].add_note(f"With named columns, the policy raised {error!r}")
                errors.append(error)
            else:
                if (
                    self._is_encoding_unknown
                    and encoding is not None
                    and decode is None
                    and self._takes_indices(step, encoding, ndim)
                ):
                    encoding = np.arange(len(encoding))[:, None]
                    outputs = self._call_policy(step, self._encode_observations(encoding, observations), ndim)
                self._conventions = [(encoding, ndim, decode)]
                self._is_encoding_unknown = False
                return outputs
        raise errors[0]

    def _sample_outputs(self, outputs: _Outputs) -> _Outputs:
        if not isinstance(self.space, int) or outputs.shape[1] == 1:
            return outputs
        cdfs = validate_probabilities(outputs, "the policy's outputs").cumsum(1)
        return (cdfs[:, :-1] <= self._rng.random((len(outputs), 1))).sum(1, keepdims=True)

    def sample_actions(self, step: int, observations: _Observations) -> Shaped[np.ndarray, "n k"]:
        """Return actions. They are not checked against the bounds of `space`."""
        if self.table is not None:
            return self._sample_table(step, self._find_rows(observations))
        return cast(np.ndarray, self._sample_outputs(self.compute_outputs(step, observations)))

    @property
    def is_stationary(self) -> bool:
        """Whether the policy is given no step: it is a function of the observations, or a table [S, A]."""
        return not hasattr(self.policy, "act") if self.table is None else self.table.ndim == 2

    def has_random_outputs(self, horizon: int, observations: _Observations) -> bool:
        """Return whether the policy samples its own actions, so that `compute_outputs` is random."""
        if self.table is not None or self._is_greedy:
            return False
        rows = observations[np.linspace(0, len(observations) - 1, _STOCHASTICITY_SAMPLE_SIZE).astype(int)]
        pairs = (
            (self.compute_outputs(step, rows), self.compute_outputs(step, rows)) for step in range(horizon)
        )
        return not all(is_traced(pair) or np.array_equal(*pair) for pair in pairs)

    def tabulate_probabilities(self, horizon: int) -> Float[AnyArray, "*H S A"] | None:
        """Return probabilities [S, A] or [H, S, A] at the enumerated states.

        Return None if the policy samples its own actions, because its probabilities are then unknown.
        """
        assert isinstance(self.space, int)
        self.check_horizon(horizon)
        if self.table is not None:
            return self.table if self.horizon is None else self.table[:horizon]
        states = np.arange(len(self._encodings[0]))[:, None]
        if isinstance(self.policy, NetworkPolicy) and self.policy.space == self.space:
            encoded = self._encode_observations(self._conventions[0][0], states)
            step_outputs = [self.policy.compute_probabilities(step, encoded) for step in range(horizon)]
        elif self._is_greedy:
            encoded = self._encode_observations(self._conventions[0][0], states)
            step_outputs = list(self.policy.act_all_steps(encoded, horizon).reshape(horizon, len(states), -1))
        elif self.has_random_outputs(horizon, states):
            return None
        else:
            step_outputs = [self.compute_outputs(step, states) for step in range(horizon)]
        outputs = get_array_namespace(step_outputs).stack(step_outputs)
        return outputs if outputs.shape[-1] > 1 else _encode_actions(outputs, self.space)


def _encode_actions(actions: Shaped[AnyArray, "H n 1"], action_count: int) -> Float[AnyArray, "H n A"]:
    """Validate discrete `actions`, and return them one-hot."""
    rows = validate_actions(actions.reshape(-1, 1), action_count, "the policy's actions")
    return (rows.reshape(actions.shape) == np.arange(action_count)).astype(np.float32)


class TransitionBatch(NamedTuple):
    """Transitions, with the step and the episode index of each."""

    observations: Shaped[np.ndarray, "n d"]
    actions: Shaped[np.ndarray, "n k"]
    rewards: Float[np.ndarray, " n"]
    next_observations: Shaped[np.ndarray, "n d"]
    terminated: Bool[np.ndarray, " n"]
    steps: Int[np.ndarray, " n"]
    episodes: Int[np.ndarray, " n"]


def simulate_episodes(
    actor: Actor, oracle: Oracle, episode_count: int, horizon: int
) -> Iterator[TransitionBatch]:
    """Yield the transitions of the running episodes at each step.

    In a `FiniteSimulator`, `actor` takes state indices. A terminated row repeats its observation as the next.
    """
    observe = oracle.simulator.observe
    assert observe is not None
    states = oracle.sample_initial_states(episode_count)
    actor.match_columns(lambda: observe(oracle.codec.example))
    observations = oracle.observe(states)
    is_running = np.ones(episode_count, bool)
    for step in range(horizon):
        inputs = states if isinstance(oracle.simulator, FiniteSimulator) else observations
        actions = actor.sample_actions(step, inputs).astype(np.float64)
        validate_actions(actions, oracle.space, "the policy's actions")
        # Terminated episodes stay in the batch, so that its size never changes.
        result = oracle.step(step, states, actions)
        states = np.where(is_running[:, None], result.states, states)
        next_observations = oracle.observe(states)
        episodes = np.flatnonzero(is_running)
        yield TransitionBatch(
            observations=observations[episodes],
            actions=actions[episodes],
            rewards=result.rewards[episodes],
            next_observations=next_observations[episodes],
            terminated=result.done[episodes],
            steps=np.full(len(episodes), step),
            episodes=episodes,
        )
        observations = next_observations
        is_running = is_running & ~result.done
        if not is_running.any():
            break
