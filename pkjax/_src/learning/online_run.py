"""`OnlineRun`, the result of `explore_environment` and `learn_online`."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from pkjax._src.core.pytree import Pytree, static
from pkjax._src.learning.q_function import GreedyPolicy
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.policies import TablePolicy


class OnlineHistory(NamedTuple):
    """One entry for each round of planning.

    Attributes:
        steps: The number of rows that had been collected, `[r]`.
        responses: The largest response to a pair that the fitted model can reach, `[r]`. For finite states it
            is weighted by the best probability of reaching the pair. It is an estimate, not a bound.
        values: The best policy's return in the fitted model, `[r]`, or NaN if there was no policy.

    Example:
        >>> bandit = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 1)
        >>> history = pk.explore_environment(bandit, max_steps=30, key=jax.random.key(0)).history
        >>> int(history.steps[-1]), float(history.responses[-1].round(2))
        (30, 0.25)
    """

    steps: Int[np.ndarray, " r"]
    responses: Float[np.ndarray, " r"]
    values: Float[np.ndarray, " r"]


class OnlineRun(Pytree):
    """The rows that were collected in an environment, and what was learned from them.

    Attributes:
        transitions: Every row, after those of any earlier log, with `steps` and `episodes`.
        policy: The best policy so far; None from `explore_environment`.
        returns: The return of each finished episode, `[e]`, including exploring and resumed ones.
        episode_ends: The number of rows at the end of each of those episodes, `[e]`.
        history: The coverage and the policy's value after each round.
        interruption: None if the run used all of its steps. Otherwise the exception that stopped it, as text.

    Example:
        >>> bandit = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 1, rewards=[[0.0, 1.0]])
        >>> run = pk.learn_online(bandit, max_steps=30, key=jax.random.key(0))
        >>> len(run.transitions), int(run.policy.act(0, [0])), float(run.returns[-1])
        (30, 1, 1.0)
    """

    _: dataclasses.KW_ONLY
    transitions: Transitions
    policy: GreedyPolicy | TablePolicy | None
    returns: Float[np.ndarray, " e"]
    episode_ends: Int[np.ndarray, " e"]
    history: OnlineHistory
    interruption: str | None = static()

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C or an exception stopped the run early."""
        return self.interruption is not None

    def __repr__(self) -> str:
        status = f", interruption={self.interruption!r}" if self.interrupted else ""
        return f"OnlineRun(rows={len(self.transitions)}, episodes={len(self.returns)}{status})"
