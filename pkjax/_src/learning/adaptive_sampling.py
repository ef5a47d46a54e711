"""The base class of adaptive sampling algorithms, eq. (13), and their query history."""

import abc
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from numpy.typing import ArrayLike

from pkjax._src.core.pytree import Pytree, static
from pkjax._src.core.validation import as_float_array
from pkjax._src.domains import Box
from pkjax._src.mdp.conversion import get_action_dim, validate_actions
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.mdp.oracle import Oracle
from pkjax._src.mdp.simulator import FiniteSimulator

# `(steps, states, actions)` of one query, or of a batch with one query per row.
QueryBatch = tuple[ArrayLike, ArrayLike, ArrayLike]


class History(NamedTuple):
    """The `i` queries that a sampler has made so far, and their outcomes.

    The states of a finite MDP and discrete actions are integers `[i]`. Other states and actions are floats
    `[i, d]`.

    Attributes:
        steps: The step of each query, `[i]`.
        states: The queried states.
        actions: The queried actions.
        next_states: The sampled next states. Where `done` is true, they equal `states`.
        done: Whether each query terminated the episode, `[i]`.

    Example:
        >>> def follow_trajectory(key, history, left):
        ...     return 0, history.next_states[-1] if len(history.steps) else 0, 0
        >>> cycle = pk.FiniteMDP([[[0, 1]], [[1, 0]]], [1, 0], 1, rewards=[[0.0], [1.0]]).simulator()
        >>> sampler = pk.theory.AdaptiveSampler(follow_trajectory)
        >>> pk.fitted_q(cycle, samples=4, key=jax.random.key(0), design=sampler).design.weights.tolist()
        [0.5, 0.5]
    """

    steps: Int[np.ndarray, " i"]
    states: Shaped[np.ndarray, "i *d"]
    actions: Shaped[np.ndarray, "i *k"]
    next_states: Shaped[np.ndarray, "i *d"]
    done: Bool[np.ndarray, " i"]


class QueryDistribution(NamedTuple):
    """Entrywise bounds on a sampler's mean query distribution. They are estimates unless `is_proved`."""

    lower: Float[np.ndarray, " S*A"]
    upper: Float[np.ndarray, " S*A"]
    is_proved: bool = True


def _validate_query_batch(batch: QueryBatch, oracle: Oracle) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if not isinstance(batch, tuple | list) or len(batch) != 3:
        raise TypeError(f"a sampler must return (steps, states, actions); got {batch!r}")
    arrays = [
        as_float_array(value, f"the sampler's {name}")
        for value, name in zip(batch, ("steps", "states", "actions"), strict=True)
    ]
    widths = 1, oracle.codec.state_dim, get_action_dim(oracle.space)
    columns = list(zip(arrays, widths, strict=True))
    query_count = max(array.size // width for array, width in columns)
    if not query_count or any(array.size not in (width, query_count * width) for array, width in columns):
        raise ValueError(
            f"a sampler must return steps, states and actions of {widths} number(s) each, for one query or "
            f"equally many; got shapes {[array.shape for array in arrays]}"
        )
    steps, states, actions = (
        np.broadcast_to(array.reshape(-1, width), (query_count, width)).astype(np.float64)
        for array, width in columns
    )
    if isinstance(oracle.simulator, FiniteSimulator):
        validate_actions(states, oracle.simulator.mdp.shape[0], "the sampler's states")
    validate_actions(steps, oracle.horizon, "the sampler's steps")
    return steps[:, 0], states, np.asarray(validate_actions(actions, oracle.space, "the sampler's actions"))


def _allocate_history(oracle: Oracle, n: int) -> History:
    is_finite = isinstance(oracle.simulator, FiniteSimulator)
    states = np.zeros(n, int) if is_finite else np.zeros((n, oracle.codec.state_dim))
    actions = np.zeros((n, oracle.space.dim)) if isinstance(oracle.space, Box) else np.zeros(n, int)
    return History(
        steps=np.zeros(n, int),
        states=states,
        actions=actions,
        next_states=states.copy(),
        done=np.zeros(n, bool),
    )


class Sampler(Pytree, abc.ABC):
    """A sampling algorithm of eq. (13): each query may depend on the outcomes of the earlier ones.

    Attributes:
        n: The number of queries in one run. A larger budget is split into independent runs, as in
            Algorithm 3. None means a single run.
    """

    n: int | None = static()

    @abc.abstractmethod
    def choose(self, oracle: Oracle, history: History, left: int) -> QueryBatch:
        """Return the next queries. `left` queries remain in this run, and any excess is dropped."""

    def compute_distribution(self, mdp: FiniteMDP, n: int) -> QueryDistribution | None:
        """Bound the query distribution of a run of `n` queries. Return None if there is no closed form."""
        return None

    def collect_history(self, oracle: Oracle, n: int, *, answered: bool) -> History:
        """Run `n` queries. The last batch affects no choice, so it is simulated only if `answered`."""
        history = _allocate_history(oracle, n)
        start = 0
        while start < n:
            batch = self.choose(oracle, History(*(buffer[:start] for buffer in history)), n - start)
            columns = [column[: n - start] for column in _validate_query_batch(batch, oracle)]
            stop = start + len(columns[0])
            if answered or stop < n:
                outcome = oracle.step(*columns)
                columns += [outcome.states, outcome.done]
            for buffer, column in zip(history, columns, strict=False):
                buffer[start:stop] = column.reshape(buffer[start:stop].shape)
            start = stop
        return history

    def sample_queries(
        self, oracle: Oracle, count: int
    ) -> tuple[Float[np.ndarray, "count d"], Float[np.ndarray, "count k"]]:
        """Return the states and actions of `count` queries, from as many runs as that takes."""
        n = min(self.n or count, count)
        runs = [self.collect_history(oracle, n, answered=False) for _ in range(-(-count // n))]
        _, states, actions, *_ = (np.concatenate(columns)[:count] for columns in zip(*runs, strict=True))
        return states.reshape(count, -1).astype(np.float64), actions.reshape(count, -1).astype(np.float64)
