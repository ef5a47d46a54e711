"""The generative model of Algorithm 1, and checks that its functions are pure."""

import contextlib
import dataclasses
import gc
import os
import pickle
import random
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float, Int

from pkjax._src.core.fingerprints import CONSTANT_PACKAGES, get_function_inputs, get_package
from pkjax._src.core.precision import is_x64_enabled
from pkjax._src.core.rows import is_resolved_in_float32
from pkjax._src.core.validation import as_bounded_float, as_positive_int, check_concrete
from pkjax._src.mdp.conversion import ActionSpace, as_action_space
from pkjax._src.mdp.planning import sparsify_transitions

if TYPE_CHECKING:
    from pkjax._src.mdp.finite_mdp import FiniteMDP

# The largest float32 rounding error of a feature or a reward, as a fraction of its range.
_FLOAT32_RTOL = 1e-5

# The breadth-first search for generators visits at most this many objects.
_MAX_OBJECT_COUNT = 5000
_GENERATOR_TYPES = np.random.Generator, np.random.RandomState, random.Random
# The modules and classes of these packages hold no generator of the user's.
_LIBRARY_PACKAGES = CONSTANT_PACKAGES | sys.stdlib_module_names | {"flax", "gymnasium", "gymnax", "pkjax"}
# The functions that seed a new, unseeded generator. NumPy's and `secrets` call the last.
_ENTROPY_SOURCES = (os, "urandom"), (random.Random, "seed"), (random, "_urandom")

# The test for hidden state runs this many trials: one call of `initial`, then `_REPEAT_COUNT` equal queries.
_TRIAL_COUNT = 64
_REPEAT_COUNT = 4
# The probability that it rejects a valid `step` that draws noise from its own generator.
_SIGNIFICANCE_LEVEL = 1e-6

HIDDEN_STATE_MESSAGE = (
    "the simulator's step depends on earlier calls: it ignores `state`, or keeps part of the state "
    "elsewhere. Compute the result from (key, h, state, action) alone; to wrap an environment, set its whole "
    "state from `state` first"
)


@dataclasses.dataclass(frozen=True, eq=False)
class Simulator:
    """A generative model: an MDP that can be queried for one transition from any state.

    Functions that JAX can trace are vectorized and compiled. Any others are called once per query, with NumPy
    states. Each argument is also an attribute.

    Args:
        step: Maps `(key, h, state, action)` to `(next_state, reward, done)`, where `h` counts steps from 0.
        initial: Maps a key to an initial state, which is an array or a pytree of arrays.
        actions: The number of discrete actions, or a `Box` of continuous ones.
        horizon: The number of steps in an episode.
        observe: Maps a state to the features `[d]` that kernels and policies receive. Defaults to the
            flattened state.
        deterministic: Declares that `step` ignores `key` and `h`, which skips the checks for that.
        jittable: Whether JAX traces `step`, `initial` and `observe`. If True, a call that uses the simulator
            raises `ValueError` when one of them fails to trace, draws host randomness, is impure, or needs
            float64 while JAX uses float32. If False, none is traced. If None, such a function runs in Python,
            and the `pkjax` logger reports the reason once, at level INFO.

    Raises:
        TypeError: If a function is not callable, or `actions`, `horizon` or `jittable` has the wrong type.

    Example:
        >>> Simulator(lambda key, h, x, a: (x + a, -abs(x), False), lambda key: 3.0, pk.Box(-1, 1), 5).horizon
        5
    """

    step: Callable[[Any, Any, Any, Any], tuple[Any, Any, Any]]
    initial: Callable[[Any], Any]
    actions: ActionSpace
    horizon: int
    _: dataclasses.KW_ONLY
    observe: Callable[[Any], Any] | None = None
    deterministic: bool = False
    jittable: bool | None = None

    def __post_init__(self) -> None:
        vars(self).update(
            actions=as_action_space(self.actions, "actions"),
            horizon=as_positive_int(self.horizon, "horizon"),
            observe=_observe_identity if self.observe is None else self.observe,
        )
        for name, parameters in ("step", "key, h, state, action"), ("initial", "key"), ("observe", "state"):
            if not callable(function := getattr(self, name)):
                raise TypeError(f"{name} must be a function {name}({parameters}); got {function!r}")
        if not isinstance(self.jittable, bool | None):
            raise TypeError(f"jittable must be True, False or None; got {self.jittable!r}")

    def __repr__(self) -> str:
        return f"Simulator(actions={self.actions}, horizon={self.horizon})"


def _observe_identity(state: Any) -> Any:
    return state


class FiniteSimulator(Simulator):
    """The simulator of a `FiniteMDP`. It stores `mdp`, which tabular policies and regret bounds need."""

    mdp: "FiniteMDP"
    noise: float
    # Whether JAX's precision would alter the features or the rewards. `Oracle` then reads them on the host.
    needs_float64: bool

    def __init__(self, mdp: "FiniteMDP", noise: float) -> None:
        check_concrete("the MDP", mdp)
        noise = as_bounded_float(noise, "noise", 0, np.inf)
        state_count, action_count = mdp.shape
        probabilities, successor_table = sparsify_transitions(np.asarray(mdp.transitions))
        has_deterministic_transitions = np.isin(probabilities, (0, 1)).all()
        reward_table = mdp.get_rewards()[..., None]
        needs_float64 = not is_x64_enabled() and not all(
            is_resolved_in_float32(np.asarray(table), _FLOAT32_RTOL)
            for table in (mdp.features, reward_table.reshape(-1, 1))
        )
        tables = probabilities.cumsum(-1), successor_table, reward_table, mdp.initial, mdp.features
        with jax.core.eval_context(), np.errstate(over="ignore"):
            cdfs, successors, rewards, initial_probabilities, features = map(jnp.asarray, tables)

        def sample_step(key: Array, h: Array, state: Array, action: Array) -> tuple[Array, Array, Array]:
            def get_row(table: Array) -> Array:
                return table[h, state, action] if table.ndim == 4 else table[state, action]

            transition_key, noise_key = jax.random.split(key)
            # Without randomness the key is unused, so `Oracle` can reuse one batch of queries at every step.
            cdf = get_row(cdfs)
            quantile = 0.5 if has_deterministic_transitions else jax.random.uniform(transition_key)
            index = (cdf <= quantile).sum()
            reward = get_row(rewards)[0] + (noise * jax.random.normal(noise_key) if noise else 0)
            done = index == successors.shape[-1]
            return jnp.where(done, state, get_row(successors).take(index, mode="clip")), reward, done

        def sample_initial_state(key: Array) -> Array:
            return jax.random.choice(key, state_count, p=initial_probabilities)

        observations = np.asarray(mdp.features) if needs_float64 else features
        super().__init__(
            step=sample_step,
            initial=sample_initial_state,
            actions=action_count,
            horizon=mdp.horizon,
            observe=lambda state: observations[state],
        )
        vars(self).update(mdp=mdp, noise=noise, needs_float64=needs_float64)

    def sample_rewards(
        self,
        rng: np.random.Generator,
        steps: Int[np.ndarray, " n"],
        states: Int[np.ndarray, " n"],
        actions: Int[np.ndarray, " n"],
    ) -> Float[np.ndarray, " n"]:
        """Sample rewards on the host, in float64."""
        table = np.asarray(self.mdp.rewards, np.float64)
        means = table[steps, states, actions] if table.ndim == 3 else table[states, actions]
        return means + self.noise * rng.standard_normal(len(means))


class HostRandomnessError(Exception):
    """A function drew random numbers outside JAX while it was traced."""


def _get_referents(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        return list(get_function_inputs(value))
    if issubclass(type(value), type | types.ModuleType):
        is_library = get_package(value) in _LIBRARY_PACKAGES
        return [] if is_library else [*vars(value).values(), *getattr(value, "__bases__", ())]
    return gc.get_referents(value)


def _find_generators(*functions: object) -> list[object]:
    """Return the generators in the closures, globals, modules and attributes of `functions`."""
    objects = list(functions)
    visited_ids = set(map(id, functions))
    for value in objects:
        for referent in _get_referents(value)[: _MAX_OBJECT_COUNT - len(objects)]:
            if id(referent) not in visited_ids and type(referent) is not str:
                visited_ids.add(id(referent))
                objects.append(referent)
    return [
        value
        for value in objects
        if issubclass(type(value), _GENERATOR_TYPES) and not isinstance(value, random.SystemRandom)
    ]


@contextlib.contextmanager
def forbid_generator_draws(*functions: object) -> Iterator[None]:
    """Raise `HostRandomnessError` if the block advances a global generator, or one that `functions` hold."""
    generators = _find_generators(*functions)

    def serialize_states() -> bytes:
        return pickle.dumps([generators, random.getstate(), np.random.get_state(legacy=False)])

    states = serialize_states()
    yield
    if serialize_states() != states:
        raise HostRandomnessError


@contextlib.contextmanager
def forbid_entropy_reads() -> Iterator[None]:
    """Raise `HostRandomnessError` if the block reads system entropy, as a new unseeded generator does.

    Such a generator is freed before the block ends, so only its creation can be observed.
    """
    reader_threads = set()

    def wrap_source(source: Callable[..., Any]) -> Callable[..., Any]:
        def call_source(*args: Any, **kwargs: Any) -> Any:
            # `Random.seed(self, a)` reads entropy only if `a` is None.
            if len(args) < 2 or args[1] is None:
                reader_threads.add(threading.get_ident())
            return source(*args, **kwargs)

        return call_source

    with contextlib.ExitStack() as stack:
        for namespace, name in _ENTROPY_SOURCES:
            stack.callback(setattr, namespace, name, source := getattr(namespace, name))
            setattr(namespace, name, wrap_source(source))
        yield
    if threading.get_ident() in reader_threads:
        raise HostRandomnessError


class UnreadableArgument:
    """An argument that raises when it is used, to show that a function never reads it."""

    def _raise_error(self, *_: object) -> NoReturn:
        raise LookupError

    __eq__ = __hash__ = __bool__ = __array__ = __repr__ = _raise_error


def _ignores_state(step: Callable[[Any, Any], np.ndarray], actions: Sequence[Any]) -> bool:
    try:
        for action in actions:
            step(UnreadableArgument(), action)
    except Exception:
        return False
    return True


def has_hidden_state(
    initial: Callable[[], np.ndarray],
    step: Callable[[Any, Any], np.ndarray],
    get_state: Callable[[], Any],
    actions: Sequence[Any],
) -> bool:
    """Return whether the result of a fixed query depends on the calls before it.

    `initial()` returns a new initial state as a row. `step(state, action)` uses a fixed key, and returns the
    next state and then the reward as one row. `get_state()` returns a fresh copy of the query's state.
    """

    def run_trial(action: Any) -> tuple[np.ndarray, np.ndarray]:
        return initial(), np.nan_to_num([step(get_state(), action) for _ in range(_REPEAT_COUNT)])

    def is_repeatable(action: Any) -> bool:
        # The second trial shows a context that `initial` stores.
        rows = np.vstack([run_trial(action)[1] for _ in range(2)])
        return bool((rows == rows[0]).all())

    varying_actions = [action for action in actions if not is_repeatable(action)]
    if not varying_actions:
        return False
    initial_states, results = map(
        np.array, zip(*(run_trial(varying_actions[-1]) for _ in range(_TRIAL_COUNT)), strict=True)
    )
    if _ignores_state(step, actions):
        # Only a bandit, whose state is constant, may ignore it and still give varying rewards.
        return bool(np.ptp(initial_states, axis=0).any() or np.ptp(results[..., :-1], axis=(0, 1)).any())
    # Independent noise gives the first and the last query of a trial the same distribution.
    p_values = scipy.stats.ks_2samp(results[:, 0], results[:, -1], method="asymp").pvalue
    return bool(p_values.min() * len(p_values) < _SIGNIFICANCE_LEVEL)
