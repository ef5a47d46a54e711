"""`explore_environment` and `learn_online`: rounds of planning and acting that never lose a row."""

import contextlib
import logging
import os
import traceback
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from pkjax._src.core.progress import make_progress_bar
from pkjax._src.core.validation import as_key, as_positive_int, check_concrete, make_numpy_rng
from pkjax._src.domains import Box
from pkjax._src.dynamics.kernel_fit import MAX_INPUT_COLUMNS
from pkjax._src.io.serialization import resolve_output_path, save
from pkjax._src.learning.online_run import OnlineHistory, OnlineRun
from pkjax._src.learning.q_function import GreedyPolicy
from pkjax._src.logs.transitions import Transitions, validate_log
from pkjax._src.mdp.policies import TablePolicy
from pkjax._src.online.environment import RecordingEnvironment
from pkjax._src.online.kernel_agent import KernelAgent
from pkjax._src.online.tabular_agent import TabularAgent

_logger = logging.getLogger("pkjax")

_MAX_STEPS = 10_000_000
_MAX_TABULAR_STATES = 100_000
# Planning on counts is cheap, so it has more rounds.
_TABULAR_ROUND_COUNT, _KERNEL_ROUND_COUNT = 48, 20
_MIN_ROUND_STEPS = 10
# While learning, the share of the rounds that explore falls linearly from the first of these to 0 at the
# second.
_INITIAL_EXPLORING_SHARE, _EXPLORATION_END = 0.9, 0.8

_Agent = TabularAgent | KernelAgent
_Path = str | os.PathLike[str]


def _create_agent(environment: RecordingEnvironment, rng: np.random.Generator) -> _Agent:
    space = environment.space
    if not isinstance(space, Box) and environment.observation_count <= _MAX_TABULAR_STATES:
        return TabularAgent(environment, rng)
    column_count = environment.feature_count + (space.dim if isinstance(space, Box) else space)
    if column_count > MAX_INPUT_COLUMNS:
        raise ValueError(
            f"the environment has {column_count:,} observation and action columns, past the limit of "
            f"{MAX_INPUT_COLUMNS}; reduce the observations to fewer features with a wrapper"
        )
    return KernelAgent(environment, rng)


class _Runner:
    def __init__(self, environment: RecordingEnvironment, agent: _Agent, *, is_learning: bool) -> None:
        self._environment, self._agent, self._is_learning = environment, agent, is_learning
        self._history: list[tuple[int, float, float]] = []
        self._exploration_accumulator = 0.0
        self._earlier_policy: GreedyPolicy | TablePolicy | None = None
        self._has_save_failed = False

    def restore_run(self, earlier: OnlineRun | Transitions) -> None:
        environment = self._environment
        environment.add_log(earlier.transitions if isinstance(earlier, OnlineRun) else earlier)
        for row in environment.rows:
            self._agent.record_row(row)
        if isinstance(earlier, OnlineRun):
            environment.returns, environment.episode_ends = (
                earlier.returns.tolist(),
                earlier.episode_ends.tolist(),
            )
            # The next round is planned on all of these rows, and replaces any entry for them.
            entries = zip(*earlier.history, strict=True)
            self._history = [entry for entry in entries if entry[0] < len(environment.rows)]
            self._earlier_policy = earlier.policy if self._is_learning else None

    def save_checkpoint(self, path: _Path | None, interruption: str | None) -> None:
        """A failure is logged once, and does not stop the run, whose rows are still in memory."""
        if path is None:
            return
        try:
            save(path, self.build_result(interruption))
            self._has_save_failed = False
        except OSError as error:
            if not self._has_save_failed:
                _logger.warning("the run could not be saved to checkpoint %s: %s", path, error)
            self._has_save_failed = True

    def plan_round(self, progress: float) -> None:
        """Plan for the next steps, after the fraction `progress` of them."""
        self._exploration_accumulator += _INITIAL_EXPLORING_SHARE * max(1 - progress / _EXPLORATION_END, 0)
        is_exploring = (
            not self._is_learning
            or not self._environment.has_informative_rewards()
            or self._exploration_accumulator >= 0.5
        )
        self._exploration_accumulator = max(self._exploration_accumulator - is_exploring, -0.5)
        self._agent.plan_round(is_exploring=is_exploring, progress=progress, needs_policy=self._is_learning)
        self._history.append((len(self._environment.rows), self._agent.response, self._agent.value))

    def take_step(self) -> None:
        action = self._agent.select_action(*self._environment.get_observation())
        self._agent.record_row(self._environment.take_step(action))

    def build_result(self, interruption: str | None = None) -> OnlineRun:
        return OnlineRun(
            transitions=self._environment.build_log(),
            policy=self._earlier_policy if self._agent.policy is None else self._agent.policy,
            # Ctrl-C may arrive between the updates of the two lists.
            returns=np.array(self._environment.returns[: len(self._environment.episode_ends)], np.float64),
            episode_ends=np.array(self._environment.episode_ends, int),
            history=OnlineHistory._make(
                map(np.array, zip(*self._history or [(0, 1.0, np.nan)], strict=True))
            ),
            interruption=interruption,
        )


def _run_rounds(
    env: Any,
    max_steps: int,
    key: Array,
    horizon: int | None,
    resume: OnlineRun | Transitions | None,
    checkpoint: _Path | None,
    progress: bool,
    *,
    is_learning: bool,
) -> OnlineRun:
    check_concrete("key", key)
    if (max_steps := as_positive_int(max_steps, "max_steps")) > _MAX_STEPS:
        raise ValueError(f"max_steps must be at most {_MAX_STEPS:,}; got {max_steps:,}")
    if checkpoint is not None:
        checkpoint = resolve_output_path(checkpoint)
    environment_key, agent_key = jax.random.split(as_key(key))
    if resume is not None:
        if not isinstance(resume, OnlineRun | Transitions):
            raise TypeError(
                f"resume must be a run or a pk.Transitions, as from pk.load; got {type(resume).__name__}"
            )
        earlier_log = validate_log(resume.transitions if isinstance(resume, OnlineRun) else resume)
        # With the same key, a resumed run must not repeat the earlier episodes.
        environment_key = jax.random.fold_in(environment_key, len(earlier_log))
    environment = RecordingEnvironment(env, horizon, environment_key)
    agent = _create_agent(environment, make_numpy_rng(agent_key))
    runner, interruption = _Runner(environment, agent, is_learning=is_learning), None
    if resume is not None:
        runner.restore_run(resume)
    earlier_count = len(environment.rows)
    total_count = earlier_count + max_steps
    round_count = _TABULAR_ROUND_COUNT if isinstance(agent, TabularAgent) else _KERNEL_ROUND_COUNT
    round_steps = max(-(-total_count // round_count), _MIN_ROUND_STEPS)
    try:
        with make_progress_bar("learning" if is_learning else "exploring", max_steps, progress) as bar:
            for start in range(earlier_count, total_count, round_steps):
                runner.plan_round(start / total_count)
                for _ in range(min(round_steps, total_count - start)):
                    runner.take_step()
                    bar.update()
                returns = f", last return {environment.returns[-1]:.4g}" if environment.returns else ""
                bar.set_postfix_str(f"response {agent.response:.3g}{returns}")
                runner.save_checkpoint(checkpoint, "the run had not finished")
            runner.plan_round(1)
    except (KeyboardInterrupt, Exception) as error:
        if len(environment.rows) == earlier_count:
            raise
        interruption = "".join(traceback.format_exception_only(error)).strip()
        details = "" if isinstance(error, KeyboardInterrupt) else f"\n{traceback.format_exc()}"
        _logger.warning(
            "stopped after %d steps by %s; the result has every row%s",
            len(environment.rows) - earlier_count,
            interruption,
            details,
        )
        if is_learning and agent.policy is None:
            # The rows are returned even if planning fails, or is interrupted too.
            with contextlib.suppress(KeyboardInterrupt, Exception):
                runner.plan_round(1)
    # Ctrl-C here leaves the previous checkpoint, and the result is still returned.
    with contextlib.suppress(KeyboardInterrupt):
        runner.save_checkpoint(checkpoint, interruption)
    return runner.build_result(interruption)


def explore_environment(
    env: Any,
    *,
    max_steps: int,
    key: Array,
    horizon: int | None = None,
    resume: OnlineRun | Transitions | None = None,
    checkpoint: _Path | None = None,
    progress: bool = True,
) -> OnlineRun:
    """Collect a log that covers every policy well, with only reset and step. It ignores the rewards.

    Each round fits the dynamics, and plans to reach the pairs that have the largest response. After Ctrl-C or
    an exception it logs a warning, and returns the rows so far.

    Args:
        env: A gymnasium or gymnax environment or id, a `Simulator` or a `FiniteMDP`.
        max_steps: The number of calls to the environment's `step`.
        key: The random key.
        horizon: The maximum number of steps in an episode. The default is the environment's time limit.
        resume: An earlier run or log to continue from. Its rows don't count towards `max_steps`.
        checkpoint: A path to which the result is saved after each round. A failure to save is logged.
        progress: Whether to show a progress bar.

    Returns:
        The log, and its coverage after each round.

    Raises:
        TypeError: If `env` or `resume` has an unsupported type.
        ValueError: Before the first step, if a space is unsupported, no horizon is known, or `resume` does
            not match the environment.

    Example:
        >>> run = explore_environment("FrozenLake-v1", max_steps=2000, key=jax.random.key(0), progress=False)
        >>> len(np.unique(run.transitions.points, axis=0))
        44
    """
    return _run_rounds(env, max_steps, key, horizon, resume, checkpoint, progress, is_learning=False)


def learn_online(
    env: Any,
    *,
    max_steps: int,
    key: Array,
    horizon: int | None = None,
    resume: OnlineRun | Transitions | None = None,
    checkpoint: _Path | None = None,
    progress: bool = True,
) -> OnlineRun:
    """Learn a policy in few real steps, with only reset and step.

    Rounds of `explore_environment` alternate with rounds that plan for the rewards in the fitted model, and
    run the best policy. After Ctrl-C or an exception it logs a warning, and returns the rows and the best
    policy so far.

    Args:
        env: A gymnasium or gymnax environment or id, a `Simulator` or a `FiniteMDP`.
        max_steps: The number of calls to the environment's `step`.
        key: The random key.
        horizon: The maximum number of steps in an episode. The default is the environment's time limit.
        resume: An earlier run or log to continue from. Its rows don't count towards `max_steps`.
        checkpoint: A path to which the result is saved after each round. A failure to save is logged.
        progress: Whether to show a progress bar.

    Returns:
        The policy, the log, and the returns of the episodes.

    Raises:
        TypeError: If `env` or `resume` has an unsupported type.
        ValueError: Before the first step, if a space is unsupported, no horizon is known, or `resume` does
            not match the environment.

    Example:
        >>> key = jax.random.key(0)
        >>> run = learn_online("CliffWalking-v1", max_steps=1000, horizon=30, key=key, progress=False)
        >>> pk.envs.score(run.policy, "CliffWalking-v1", episodes=1).tolist()
        [-13.0]
    """
    return _run_rounds(env, max_steps, key, horizon, resume, checkpoint, progress, is_learning=True)
