"""The step budget, interruptions, checkpoints and resuming of `explore_environment` and `learn_online`."""

import gymnasium
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.environments import FaultInjector
from support.saved_results import FIXTURE_DIRECTORY

import pkjax as pk
from pkjax._src.online import interaction
from pkjax._src.online.tabular_agent import TabularAgent

HORIZON = 8
ERRORS = [KeyboardInterrupt(), RuntimeError("sensor failure")]


def make_lake(*fault):
    return FaultInjector(gymnasium.make("FrozenLake-v1", desc=["SF", "HG"]), *fault)


def run_online(env, max_steps=60, function=pk.learn_online, seed=0, **options):
    key = jax.random.key(seed)
    return function(env, max_steps=max_steps, key=key, horizon=HORIZON, progress=False, **options)


def tabulate_rows(log):
    return np.c_[log.observations, log.actions, log.rewards, log.next_observations, log.terminated]


def raise_on_call(function, call_index, error):
    indices = iter(range(10**6))

    def call_function(*arguments, **options):
        if next(indices) >= call_index:
            raise error
        return function(*arguments, **options)

    return call_function


@pytest.fixture(scope="module")
def earlier_run():
    return run_online(make_lake(), 100)


@pytest.mark.parametrize("function", [pk.explore_environment, pk.learn_online])
@pytest.mark.parametrize("max_steps", [1, 11, 97])
def test_run_logs_exactly_max_steps_calls(function, max_steps):
    run = run_online(env := make_lake(), max_steps, function)
    assert env.call_count == max_steps == run.history.steps[-1] and not run.interrupted
    assert_array_equal(tabulate_rows(run.transitions), env.rows)
    assert (run.policy is None) == (function is pk.explore_environment)


def test_run_is_determined_by_key():
    first, repeated, other = (
        tabulate_rows(run_online(make_lake(), seed=seed).transitions) for seed in (0, 0, 1)
    )
    assert np.array_equal(first, repeated) and not np.array_equal(first, other)


@pytest.mark.parametrize("error", ERRORS, ids=repr)
@pytest.mark.parametrize("method", ["step", "reset"])
@pytest.mark.parametrize("fault_step", [1, 35])
def test_run_keeps_rows_and_policy_after_environment_error(error, method, fault_step, caplog, tmp_path):
    run = run_online(env := make_lake(error, fault_step, method), checkpoint=tmp_path / "run")
    assert fault_step <= len(env.rows) < fault_step + HORIZON and type(error).__name__ in caplog.text
    for result in (run, pk.load(tmp_path / "run")):
        assert_array_equal(tabulate_rows(result.transitions), env.rows)
        assert result.interruption.startswith(type(error).__name__) and result.policy.act(0, 0) in range(4)


@pytest.mark.parametrize("error", ERRORS, ids=repr)
@pytest.mark.parametrize("method", ["step", "reset"])
def test_run_raises_error_before_first_row(error, method):
    with pytest.raises(type(error)):
        run_online(make_lake(error, 0, method))


@pytest.mark.parametrize("error", ERRORS, ids=repr)
@pytest.mark.parametrize("round_index", [1, 3, 6])
def test_run_keeps_rows_and_last_policy_after_planning_error(error, round_index, monkeypatch):
    monkeypatch.setattr(
        TabularAgent, "plan_round", raise_on_call(TabularAgent.plan_round, round_index, error)
    )
    run = run_online(env := make_lake())
    assert_array_equal(tabulate_rows(run.transitions), env.rows)
    assert (
        run.interrupted and len(env.rows) == 10 * round_index and (run.policy is None) == (round_index == 1)
    )


@pytest.mark.parametrize(
    "observation, reward, message",
    [
        (np.nan, 0, "not finite"),
        (9, 0, "0 to 3"),
        ([0, 1], 0, "1 number"),
        ("a", 0, "1 number"),
        (0, np.inf, "reward"),
    ],
)
def test_run_keeps_rows_before_invalid_step_result(observation, reward, message):
    run = run_online(env := make_lake(lambda *_: (observation, reward, False, False, {}), 25))
    assert_array_equal(tabulate_rows(run.transitions), env.rows[:25])
    assert message in run.interruption


@pytest.mark.parametrize("observation", [None, np.nan, 4])
def test_run_accepts_invalid_terminal_observation(observation):
    run = run_online(make_lake(lambda value, *rest: (observation if rest[1] else value, *rest)))
    assert not run.interrupted and run.transitions.terminated.any()


def test_checkpoint_is_saved_after_each_round(tmp_path):
    saved_counts = []

    def record_saved_count(*result):
        saved_counts.append(len(pk.load(tmp_path / "run").transitions))
        return result

    run_online(make_lake(record_saved_count, 10), 30, checkpoint=tmp_path / "run")
    assert saved_counts == [10] * 10 + [20] * 10 and not pk.load(tmp_path / "run").interrupted


def test_checkpoint_failure_is_logged_once_and_run_continues(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(interaction, "save", raise_on_call(pk.save, 2, OSError("No space left")))
    run = run_online(make_lake(), checkpoint=tmp_path / "run")
    assert len(run.transitions) == 60 and not run.interrupted and caplog.text.count("No space left") == 1
    assert len(pk.load(tmp_path / "run").transitions) == 20


def test_checkpoint_interrupted_twice_keeps_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(interaction, "save", raise_on_call(pk.save, 2, KeyboardInterrupt()))
    assert len(run_online(make_lake(), checkpoint=tmp_path / "run").transitions) == 30


def test_checkpoint_in_missing_directory_is_rejected_before_first_step(tmp_path):
    with pytest.raises(FileNotFoundError):
        run_online(env := make_lake(), checkpoint=tmp_path / "missing" / "run")
    assert env.call_count == 0


@pytest.mark.parametrize("source", ["run", "file", "log"])
def test_resume_extends_rows_returns_and_history(source, earlier_run, tmp_path):
    pk.save(tmp_path / "run", earlier_run)
    resume = {"run": earlier_run, "file": pk.load(tmp_path / "run"), "log": earlier_run.transitions}[source]
    run = run_online(env := make_lake(), resume=resume)
    log = run.transitions
    assert_array_equal(tabulate_rows(log), np.vstack([tabulate_rows(earlier_run.transitions), env.rows]))
    assert env.call_count == 60 and log.steps[100] == 0 and log.episodes[100] == log.episodes[99] + 1
    last_rows = np.flatnonzero(log.terminated | (log.steps == HORIZON - 1))
    assert_array_equal(run.episode_ends, last_rows + 1)
    assert_allclose(run.returns, [log.rewards[log.episodes == log.episodes[row]].sum() for row in last_rows])
    assert run.history.steps.tolist() == list(range(100 if source == "log" else 0, 161, 10))


def test_resume_keeps_earlier_policy_until_planning_gives_one(earlier_run, monkeypatch):
    monkeypatch.setattr(TabularAgent, "plan_round", lambda *_, **__: None)
    monkeypatch.setattr(TabularAgent, "select_action", lambda *_: np.zeros(1))
    assert run_online(make_lake(), 5, resume=earlier_run).policy is earlier_run.policy


@pytest.mark.parametrize(
    "observations, actions, options, message",
    [
        ([0, 1], [0, 1], {}, "steps or episodes"),
        ([[0, 0], [1, 1]], [0, 1], {"steps": [0, 0]}, "2 observation column"),
        ([0, 1], [0, 4], {"steps": [0, 0]}, "integers from 0 to 3"),
        ([0, 1], [0, 0.5], {"steps": [0, 0]}, "integers from 0 to 3"),
        ([0, 7], [0, 1], {"steps": [0, 0]}, "not states"),
        ([0, 0.5], [0, 1], {"steps": [0, 0]}, "not states"),
        ([0, 1], [0, 1], {"steps": [0, 0], "states": 16}, "16 states"),
    ],
)
def test_resume_rejects_mismatched_log_before_first_step(observations, actions, options, message):
    log = pk.Transitions(observations, actions, [0, 0], observations, [True, True], **options)
    with pytest.raises(ValueError, match=message):
        run_online(env := make_lake(), resume=log)
    assert env.call_count == 0


def test_resume_rejects_path():
    with pytest.raises(TypeError, match=r"resume must be .*pk\.load"):
        run_online(make_lake(), resume="run.pkjax")


def test_saved_run_of_version_3_loads_and_resumes():
    saved = pk.load(FIXTURE_DIRECTORY / "version3-online.pkjax")
    assert (len(saved.transitions), saved.history.values[-1], int(saved.policy.act(0, 0))) == (30, 1, 1)
    bandit = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 1, rewards=[[0.0, 1.0]])
    run = pk.learn_online(bandit, max_steps=5, key=jax.random.key(0), resume=saved, progress=False)
    assert len(run.returns) == 35
