"""Batched, counted queries to a simulator, and their outcomes."""

import copy
import logging
import weakref
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32
from numpy.typing import ArrayLike

from pkjax._src.core.precision import is_x64_enabled
from pkjax._src.core.pytree import Pytree, take_rows
from pkjax._src.core.rows import MIN_BUCKET_SIZE, get_bucket_size, is_resolved_in_float32, pad_with_copies
from pkjax._src.core.tracing import TracedFunction
from pkjax._src.core.validation import AnyArray, is_traced, make_numpy_rng
from pkjax._src.domains import Box
from pkjax._src.mdp.conversion import StateCodec, as_row, convert_lists_to_arrays, get_leaves
from pkjax._src.mdp.simulator import (
    HIDDEN_STATE_MESSAGE,
    FiniteSimulator,
    HostRandomnessError,
    Simulator,
    UnreadableArgument,
    forbid_entropy_reads,
    forbid_generator_draws,
    has_hidden_state,
)

# A function that ignores its key is traced this many times, to detect randomness from another source.
_KEYLESS_TRACE_COUNT = 100
# The maximum number of discrete actions in the check for hidden state.
_PROBE_ACTION_COUNT = 4
# The largest float32 rounding error of a state, as a fraction of its change over one step.
_FLOAT32_RTOL = 1e-2
# States of smaller magnitude are exempt from that check.
_MIN_CHECKED_MAGNITUDE = 16

_States = Float[np.ndarray, "n D"]
_Actions = Shaped[np.ndarray, "n k"]

_logger = logging.getLogger("pkjax")
# For each simulator, the names of the functions whose fallback to Python has been logged.
_logged_fallbacks: weakref.WeakKeyDictionary[Simulator, set[str]] = weakref.WeakKeyDictionary()


class Outcome(NamedTuple):
    """The results of a batch of queries. A terminated row repeats the observation of its query."""

    rewards: Float[AnyArray, "*H n"]
    observations: Float[AnyArray, "*H n d"]
    done: Bool[AnyArray, "*H n"]


class StoredOutcomes(Pytree):
    """Outcomes in memory. The leading axis is the step, or has length 1 if all steps share one batch."""

    batches: Outcome

    @property
    def is_stationary(self) -> bool:
        return len(self.batches.rewards) == 1

    @property
    def dtype(self) -> np.dtype:
        return self.batches.observations.dtype

    def get_outcome(self, step: Array | int) -> Outcome:
        return take_rows(self.batches, 0 if self.is_stationary else step)

    def pad_rows(self, row_count: int) -> "StoredOutcomes":
        """Extend each batch to `row_count` rows with copies."""
        return jax.tree.map(lambda leaf: pad_with_copies(leaf.swapaxes(0, 1), row_count).swapaxes(0, 1), self)


class _LazyOutcomes(Pytree):
    """Outcomes that are sampled on access, so that memory does not grow with the horizon."""

    step_fn: TracedFunction
    observe_fn: TracedFunction
    states: Any
    actions: Shaped[AnyArray, "n *k"]
    key_data: UInt32[Array, " _"]
    # The index of each row's key among those of a step. A padding row has that of the row that it copies.
    key_indices: Int[AnyArray, " n"]

    is_stationary = False

    @property
    def dtype(self) -> np.dtype:
        return self.observe_fn.code.jaxpr.outvars[0].aval.dtype

    def get_outcome(self, step: Array | int) -> Outcome:
        def sample_outcome(key: Array, state: Any, action: AnyArray) -> Outcome:
            next_state, reward, done = self.step_fn(key, step, state, action)
            return Outcome(reward, jnp.where(done, self.observe_fn(state), self.observe_fn(next_state)), done)

        key = jax.random.fold_in(jax.random.wrap_key_data(self.key_data), step)
        keys = jax.random.split(key, len(self.actions))[self.key_indices]
        return jax.vmap(sample_outcome)(keys, self.states, self.actions)

    def pad_rows(self, row_count: int) -> "_LazyOutcomes":
        """Extend the queries to `row_count` rows with copies."""
        columns = {"states": self.states, "actions": self.actions, "key_indices": self.key_indices}
        return self._replace(**jax.tree.map(lambda leaf: pad_with_copies(leaf, row_count), columns))


Outcomes = StoredOutcomes | _LazyOutcomes


@jax.jit
def _sample_lazy_rewards(outcomes: _LazyOutcomes, steps: Int[AnyArray, " H"]) -> Float[Array, "H n"]:
    return jax.lax.map(lambda step: outcomes.get_outcome(step).rewards, steps)


def get_all_rewards(outcomes: Outcomes, horizon: int) -> Float[np.ndarray, "H n"]:
    """Return the rewards that `get_outcome` gives at every step. They count as no additional queries."""
    if isinstance(outcomes, _LazyOutcomes):
        padded = outcomes.pad_rows(get_bucket_size(row_count := len(outcomes.actions)))
        return np.asarray(_sample_lazy_rewards(padded, np.arange(horizon, dtype=np.int32)))[:, :row_count]
    return np.broadcast_to(outcomes.batches.rewards, (horizon, outcomes.batches.rewards.shape[1]))


class _StepResult(NamedTuple):
    states: _States
    rewards: Float[np.ndarray, " n"]
    done: Bool[np.ndarray, " n"]


def _get_batch_size(row_count: int) -> int:
    """Return a power of two. Exploration uses many batch sizes, so finer buckets would compile more."""
    return 1 << (max(row_count, MIN_BUCKET_SIZE) - 1).bit_length()


@jax.jit
def _map_function(function: TracedFunction, *args: Any) -> Any:
    return jax.vmap(function)(*args)


def _map_rows(function: TracedFunction, row_count: int, *args: Any) -> Any:
    """Apply `function` to the first `row_count` rows of `args`, and return NumPy arrays."""
    batch_size = _get_batch_size(row_count)
    results = _map_function(function, *jax.tree.map(lambda leaf: pad_with_copies(leaf, batch_size), args))
    return take_rows(jax.device_get(results), slice(row_count))


def _validate_finite(values: np.ndarray, function_name: str, states: _States) -> np.ndarray:
    is_invalid = ~np.isfinite(values.reshape(len(values), -1)).all(1)
    if is_invalid.any():
        state = states[is_invalid.argmax()].tolist()
        raise ValueError(f"the simulator's {function_name} gave NaN or infinity at state {state}")
    return values


def _validate_result(result: _StepResult, states: _States) -> _StepResult:
    # The next state of a terminated row is never used, so it may be NaN.
    next_states = _validate_finite(np.where(result.done[:, None], states, result.states), "step", states)
    return _StepResult(next_states, _validate_finite(result.rewards, "step", states), result.done)


class Oracle:
    """Queries a simulator in batches, compiled if JAX can trace it, and counts the queries.

    States are NumPy rows [n, D] in the format of `codec`, and actions are NumPy rows [n, k].
    """

    def __init__(self, simulator: Simulator, key: Array) -> None:
        self.simulator = simulator
        self.space = simulator.actions
        self.horizon = simulator.horizon
        self.query_count = 0
        self._is_state_checked = False
        self._fallback_reasons: dict[str, str] = {}
        self.reset_key(key)
        self.codec = StateCodec(self._call_initial(self.draw_key()))
        initial = self._trace_function("initial", self._call_initial, key)
        self._traced_initial = initial if initial is not None and initial.get_used_inputs()[0] else None
        self._traced_step = self._trace_step()
        self._traced_observe = self._trace_function("observe", self._call_observe, self.codec.example)

    def reset_key(self, key: Array) -> Self:
        self._key = key
        self._key_count = 0
        return self

    def draw_key(self) -> Array:
        self._key_count += 1
        return jax.random.fold_in(self._key, self._key_count)

    def _split_key(self, count: int) -> Array:
        """Return a padded batch of at least `count` keys."""
        return jax.random.split(self.draw_key(), _get_batch_size(count))

    def make_rng(self) -> np.random.Generator:
        return make_numpy_rng(self.draw_key())

    def _call_initial(self, key: Array) -> Any:
        return convert_lists_to_arrays(self.simulator.initial(key))

    def _call_step(self, *args: Any) -> tuple[Any, AnyArray, AnyArray]:
        """Call `simulator.step`, and check the structure and the sizes of its result."""
        try:
            result = self.simulator.step(*args)
            if not isinstance(result, tuple | list) or len(result) != 3:
                raise TypeError(f"step must return (next_state, reward, done); got {result!r}")
            state, reward, done = result
            if (sizes := (as_row(state).size, np.size(reward), np.size(done))) != (
                self.codec.state_dim,
                1,
                1,
            ):
                raise ValueError(
                    f"step must return a state of {self.codec.state_dim} number(s), as initial does, one "
                    f"reward and one flag; got sizes {sizes}"
                )
            return convert_lists_to_arrays(state), as_row(reward)[0], as_row(done)[0] != 0
        except jax.errors.UnexpectedTracerError as error:
            # The attempt to trace the simulator left a tracer in its hidden state.
            raise ValueError(HIDDEN_STATE_MESSAGE) from error

    def _call_observe(self, state: Any) -> Float[AnyArray, " d"]:
        assert self.simulator.observe is not None
        row = as_row(self.simulator.observe(state))
        return row if row.dtype == np.float32 else row.astype(float)

    def _report_fallback(self, name: str, cause: str, error: Exception | None = None) -> None:
        """Record why the function `name` can't be traced. Raise if `jittable` is True, or else log it."""
        reason = self._fallback_reasons[name] = f"the simulator's {name} {cause}"
        if self.simulator.jittable:
            raise ValueError(f"jittable=True, but {reason}") from error
        if name not in (logged_names := _logged_fallbacks.setdefault(self.simulator, set())):
            logged_names.add(name)
            _logger.info("Falling back to one Python call per query, because %s", reason)

    def explain_fallback(self) -> str:
        """Return why the simulator runs in Python, for the error of a call that needs to trace it."""
        if self.simulator.jittable is False:
            return "the simulator has jittable=False"
        return "; ".join(self._fallback_reasons.values())

    def _trace_function(
        self, name: str, function: Callable[..., Any], *examples: Any, trace_count: int = 2
    ) -> TracedFunction | None:
        """Trace the simulator's function `name`, or return None if it must run in Python.

        An error that is not specific to tracing recurs when the function is called with concrete arguments.
        """
        simulator = self.simulator
        if simulator.jittable is False:
            return None
        if isinstance(simulator, FiniteSimulator):
            # Its functions are pure. With `needs_float64`, `observe` indexes a NumPy array.
            is_on_host = name == "observe" and simulator.needs_float64
            return None if is_on_host else TracedFunction.create(function, *examples)
        functions = simulator.step, simulator.initial, simulator.observe
        try:
            with forbid_generator_draws(*functions):
                trace = TracedFunction.create(function, *examples)
            # The first trace may store a new generator, or read entropy only to import or compile something.
            with forbid_generator_draws(*functions), forbid_entropy_reads():
                # Other host state, such as a counter that seeds a generator, makes the traces differ.
                is_pure = all(
                    trace.has_same_trace(TracedFunction.create(function, *examples, trace_rules=False))
                    for _ in range(trace_count - 1)
                )
        except HostRandomnessError:
            self._report_fallback(name, "draws host randomness, outside jax.random")
        except Exception as error:
            summary = str(error).strip().partition("\n")[0]
            self._report_fallback(name, f"raised {type(error).__name__} when traced: {summary}", error)
        else:
            if is_pure:
                return trace
            self._report_fallback(name, "is impure: two traces with the same arguments differ")
        return None

    def _trace_step(self) -> TracedFunction | None:
        """Trace `step`, and update `codec` to the dtypes of the states that it returns."""

        def call_step(key: Array, h: Array, state: Any, action: Array) -> tuple[Any, Array, Array]:
            next_state, reward, done = self._call_step(key, h, state, action)
            leaves = zip(get_leaves(next_state), self.codec.leaves, strict=True)
            next_state = self.codec.unflatten([jnp.reshape(leaf, example.shape) for leaf, example in leaves])
            return next_state, jnp.asarray(reward, float), jnp.asarray(done)

        action = self.space.low if isinstance(self.space, Box) else np.int32(0)
        examples = self._key, np.int32(0), self.codec.example, action
        if (trace := self._trace_function("step", call_step, *examples)) is None:
            return None
        uses_key, _, *uses_state, _ = trace.get_used_inputs()
        if not any(uses_state):
            # `initial` may store a context, which the trace would hold as a constant.
            self._call_initial(jax.random.fold_in(self._key, 0))
            if not trace.has_same_trace(TracedFunction.create(call_step, *examples)):
                raise ValueError(HIDDEN_STATE_MESSAGE)
        is_trusted = uses_key or self.simulator.deterministic or isinstance(self.simulator, FiniteSimulator)
        if not is_trusted and not self._trace_function(
            "step", call_step, *examples, trace_count=_KEYLESS_TRACE_COUNT
        ):
            return None
        if not is_x64_enabled() and not self._is_change_resolved(as_row):
            self._report_fallback(
                "step", "changes the state by less than float32 resolves, and jax_enable_x64 is off"
            )
            return None
        # An integer state may become a float, and JAX's dtypes may be narrower than NumPy's.
        initial_dtypes = [jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in self.codec.leaves]
        example = jax.tree.map(
            lambda leaf, next_leaf: leaf.astype(jnp.result_type(leaf, next_leaf.dtype)),
            self.codec.example,
            trace.get_output_shapes()[0],
        )
        self.codec = StateCodec(example)
        if initial_dtypes == [leaf.dtype for leaf in self.codec.leaves]:
            return trace
        return TracedFunction.create(call_step, self._key, np.int32(0), self.codec.example, action)

    def get_traced_functions(self) -> tuple[TracedFunction, TracedFunction, TracedFunction] | None:
        """Return the traces of `initial`, `step` and `observe`, or None unless all three are traceable."""
        if self._traced_step is None or self._traced_observe is None:
            return None
        initial = self._traced_initial or self._trace_function(
            "initial", self._call_initial, self._key, trace_count=_KEYLESS_TRACE_COUNT
        )
        return None if initial is None else (initial, self._traced_step, self._traced_observe)

    def _convert_actions(self, actions: _Actions) -> Shaped[np.ndarray, "n *k"]:
        return actions if isinstance(self.space, Box) else actions[:, 0].astype(np.int32)

    def _unpack_states(self, states: _States) -> list[Any]:
        leaves = get_leaves(self.codec.unpack_states(states))
        return [self.codec.unflatten(state) for state in zip(*leaves, strict=True)]

    def _get_probe_actions(self) -> list[int] | list[np.ndarray]:
        if isinstance(space := self.space, Box):
            return [np.array(bound, np.float64) for bound in (space.low, space.high)]
        return np.unique(np.linspace(0, space - 1, _PROBE_ACTION_COUNT).astype(int)).tolist()

    def _is_change_resolved(self, convert_state: Callable[[Any], AnyArray]) -> bool:
        """Return whether float32 resolves the change in `convert_state(state)` over one untraced step."""
        if isinstance(self.simulator, FiniteSimulator) or is_traced(self._key):
            return True
        leaves_64_bit = [leaf for leaf in self.codec.leaves if leaf.dtype.itemsize == 8 and leaf.size]
        if all(abs(leaf).max() < _MIN_CHECKED_MAGNITUDE for leaf in leaves_64_bit):
            return True
        initial_row = self.codec.pack_states(jax.tree.map(lambda leaf: leaf[None], self.codec.example))
        try:
            states = self._unpack_states(initial_row) + [
                self._call_step(self._key, 0, self._unpack_states(initial_row)[0], action)[0]
                for action in self._get_probe_actions()
            ]
            # A step that needs JAX arrays, or returns float32, sets its own precision.
            if any(getattr(leaf, "dtype", None) == np.float32 for leaf in jax.tree.leaves(states)):
                return True
            rows = np.array(list(map(convert_state, states)), np.float64)
        except Exception:
            return True
        return is_resolved_in_float32(rows, _FLOAT32_RTOL)

    def are_observations_resolved(self) -> bool:
        """Return whether float32 resolves the differences between observations."""
        if isinstance(self.simulator, FiniteSimulator):
            return is_resolved_in_float32(np.asarray(self.simulator.mdp.features), _FLOAT32_RTOL)
        return self._is_change_resolved(self._call_observe)

    def _check_result_concrete(self, result: Any) -> None:
        """Raise if an untraced query returned a tracer, which `step` can only have read from elsewhere."""
        if is_traced(result):
            error = ValueError(HIDDEN_STATE_MESSAGE)
            error.add_note(f"step returned a tracer, but runs in Python because {self.explain_fallback()}")
            raise error

    def check_hidden_state(self, step: int, states: _States) -> None:
        """Raise `ValueError` if an untraced query at `states[0]` depends on earlier calls."""
        if self._is_state_checked or self._traced_step is not None:
            return
        self._is_state_checked = True
        # Drawing keys from a copy leaves this oracle's random stream unchanged.
        draw_key = copy.copy(self).draw_key

        def run_query(state: Any, action: Any) -> np.ndarray:
            next_state, reward, _ = result = self._call_step(self._key, step, state, copy.copy(action))
            self._check_result_concrete(result)
            return np.append(as_row(next_state), reward).astype(np.float64)

        if has_hidden_state(
            initial=lambda: np.asarray(as_row(self._call_initial(draw_key()))),
            step=run_query,
            get_state=lambda: self._unpack_states(states[:1])[0],
            actions=self._get_probe_actions(),
        ):
            raise ValueError(HIDDEN_STATE_MESSAGE)

    def _check_changed_state(self, steps: np.ndarray, states: _States, result: _StepResult) -> None:
        """Call `check_hidden_state` at a state that changed. A step that returns its state has read it."""
        if not self._is_state_checked and len(rows := np.flatnonzero((result.states != states).any(1))):
            self.check_hidden_state(int(steps[rows[0]]), states[rows])

    def sample_initial_states(self, count: int) -> _States:
        keys = self._split_key(count)
        if self._traced_initial is not None:
            return self.codec.pack_states(_map_rows(self._traced_initial, count, keys))
        return np.array([as_row(self.simulator.initial(key)) for key in islice(keys, count)], np.float64)

    def observe(self, states: _States) -> Float[np.ndarray, "n d"]:
        if isinstance(self.simulator, FiniteSimulator) and self.simulator.needs_float64:
            observations = np.asarray(self.simulator.mdp.features)[states[:, 0].astype(int)]
        elif self._traced_observe is not None and self._traced_step is not None:
            observations = _map_rows(self._traced_observe, len(states), self.codec.unpack_states(states))
        else:
            observations = np.array([self._call_observe(state) for state in self._unpack_states(states)])
        return _validate_finite(observations, "observe", states)

    def _step_on_host(
        self, keys: Iterable[object], steps: Iterable[object], states: _States, actions: _Actions
    ) -> _StepResult:
        actions = self._convert_actions(actions)
        action_arguments = actions.copy() if isinstance(self.space, Box) else actions.tolist()
        results = []
        for query in zip(keys, steps, self._unpack_states(states), action_arguments, strict=True):
            next_state, reward, done = self._call_step(*query)
            self.query_count += 1
            results.append((as_row(next_state), reward, done))
        self._check_result_concrete(results[0])
        next_states, rewards, done = (np.array(column, np.float64) for column in zip(*results, strict=True))
        return _StepResult(next_states, rewards, done != 0)

    def step(self, steps: ArrayLike, states: _States, actions: _Actions) -> _StepResult:
        """Run one query per row. `steps` is one step for all rows, or an array [n]."""
        row_count = len(states)
        steps = np.broadcast_to(np.asarray(steps, np.int32), row_count)
        if self._traced_step is None:
            is_keyless = self.simulator.deterministic
            keys = [self._key] * row_count if is_keyless else islice(self._split_key(row_count), row_count)
            result = self._step_on_host(keys, steps.tolist(), states, actions)
            self._check_changed_state(steps, states, result)
            return _validate_result(result, states)
        queries = self._split_key(row_count), steps, self.codec.unpack_states(states)
        next_states, rewards, done = _map_rows(
            self._traced_step, row_count, *queries, self._convert_actions(actions)
        )
        self.query_count += row_count
        if isinstance(self.simulator, FiniteSimulator) and self.simulator.needs_float64:
            indices = (column[:, 0].astype(int) for column in (states, actions))
            rewards = self.simulator.sample_rewards(self.make_rng(), steps, *indices)
        return _validate_result(_StepResult(self.codec.pack_states(next_states), rewards, done), states)

    def find_integer_columns(self, actions: _Actions) -> Bool[np.ndarray, " D"]:
        """Return the state columns that stay integers. Without a trace, it queries `actions` to find out."""
        is_integer = self.codec.integer_mask
        if self._traced_step is not None or not is_integer.any():
            return is_integer
        next_states = self.step(0, self.sample_initial_states(len(actions)), actions).states
        return is_integer & ~(next_states % 1).any(0)

    def _step_without_key(self, states: _States, actions: _Actions) -> list[_StepResult]:
        """Return two batches from an untraced step if it reads neither its key nor h, and otherwise none."""
        placeholders = [UnreadableArgument()] * len(states)
        try:
            results = [self._step_on_host(placeholders, placeholders, states, actions) for _ in range(2)]
        except Exception:
            return []
        self._check_changed_state(np.zeros(len(states)), states, results[0])
        return [_validate_result(result, states) for result in results]

    def sample_outcomes(self, states: _States, actions: _Actions, *, reuse: bool = False) -> Outcomes:
        """Query these pairs at every step, or only once if `reuse` is set or the outcomes can't differ."""
        if self._traced_step is not None:
            reuse = reuse or not any(self._traced_step.get_used_inputs()[:2])
        if reuse or self.simulator.deterministic or self.horizon == 1:
            results = [self.step(0, states, actions)]
        elif self._traced_step is not None and self._traced_observe is not None:
            self.query_count += self.horizon * len(states)
            return _LazyOutcomes(
                step_fn=self._traced_step,
                observe_fn=self._traced_observe,
                states=self.codec.unpack_states(states),
                actions=self._convert_actions(actions),
                key_data=jax.random.key_data(self.draw_key()),
                key_indices=np.arange(len(states), dtype=np.int32),
            )
        else:
            results = [] if self._traced_step is not None else self._step_without_key(states, actions)
            if results and all(map(np.array_equal, *results)):
                results.pop()
            else:
                results += [self.step(h, states, actions) for h in range(len(results), self.horizon)]
        batches = [Outcome(result.rewards, self.observe(result.states), result.done) for result in results]
        return StoredOutcomes(Outcome(*map(np.stack, zip(*batches, strict=True))))
