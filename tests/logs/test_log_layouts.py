"""A log's rows, order and episode starts are recovered from each layout, or the error names the cause."""

import collections
import types

import gymnasium
import h5py
import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import pkjax as pk

pytestmark = pytest.mark.no_xla_optimizations
NAMES = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
LABELS = "steps", "episodes"


def make_columns(seed, episode_count=12, state_count=None, time_limit=5):
    """Random episodes. With `state_count` they start in state 0, and states recur."""
    rng = np.random.default_rng(seed)
    rows = []
    for episode in range(episode_count):
        state = rng.normal(0, 0.1, 2) if state_count is None else 0
        for step in range(time_limit):
            successor = state + rng.normal(1, 0.1, 2) if state_count is None else rng.integers(state_count)
            terminal = step > 0 and rng.random() < 0.2
            timeout = step == time_limit - 1
            rows.append((state, rng.integers(2), rng.normal(), successor, terminal, timeout, step, episode))
            state = successor
            if terminal:
                break
    return dict(zip(NAMES + LABELS, map(np.array, zip(*rows, strict=True)), strict=True))


def select_rows(columns, indices):
    return {name: column[indices] for name, column in columns.items()}


def drop_columns(columns, *names):
    return {name: column for name, column in columns.items() if name not in names}


def construct_log(columns):
    labels = {name: columns[name] for name in LABELS if name in columns}
    return pk.Transitions(*(columns[name] for name in NAMES[:5]), **labels)


def get_cut_rows(columns):
    return columns["timeouts"] & ~columns["terminals"]


def assert_same_rows(log, columns, has_steps=True):
    """Compare in any row order."""

    def count_rows(observations, actions, rewards, successors, terminated, steps):
        successors = np.reshape(successors, (len(rewards), -1)) * ~terminated[:, None]
        table = np.column_stack([observations, actions, rewards, successors, terminated, steps * has_steps])
        return collections.Counter(map(tuple, table.tolist()))

    actual = log.observations, log.actions, log.rewards, log.next_observations, log.terminated
    expected = count_rows(*(columns[name] for name in NAMES[:5]), columns["steps"])
    assert count_rows(*actual, log.steps if has_steps else 0 * log.rewards) == expected
    starts = columns["observations"][columns["steps"] == 0]
    assert sorted(log.observations[log.starts].ravel()) == sorted(starts.ravel())


def get_row_order(name, columns):
    indices = np.arange(len(columns["steps"]))
    return {
        "oldest first": indices,
        "newest first": indices[::-1],
        "interleaved": np.argsort(columns["steps"], kind="stable"),
        "shuffled": np.random.default_rng(0).permutation(indices),
    }[name]


def write_source(layout, columns, directory):
    if layout == "npz":
        np.savez(directory / "log.npz", **columns)
    elif layout == "hdf5":
        with h5py.File(directory / "log.hdf5", "w") as file:
            file.update(columns)
    elif layout == "pandas":
        return {name: pd.DataFrame(column).squeeze(axis=1) for name, column in columns.items()}
    else:
        return {name: column.tolist() for name, column in columns.items()}
    return directory / f"log.{layout}"


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    seed=st.integers(0, 1000),
    state_count=st.sampled_from([None, 3, 20]),
    layout=st.sampled_from(["lists", "pandas", "npz", "hdf5", "constructor"]),
    order=st.sampled_from(["oldest first", "newest first", "interleaved", "shuffled"]),
    omitted=st.sets(st.sampled_from([*LABELS, "next_observations"])),
    first_step=st.integers(0, 1),
)
def test_transitions_preserves_random_log(
    tmp_path_factory, seed, state_count, layout, order, omitted, first_step
):
    columns = make_columns(seed, state_count=state_count)
    has_steps, has_episodes, has_successors = (name not in omitted for name in (*LABELS, "next_observations"))
    is_determined = {
        "oldest first": True,
        "newest first": has_steps or has_episodes or has_successors,
        "interleaved": has_episodes or (has_steps and has_successors),
        "shuffled": has_steps + has_episodes + has_successors >= 2,
    }[order]
    # Without timeouts, a shuffled episode that returns to its start state has no unique first row.
    is_cyclic = order == "shuffled" and state_count and not has_steps
    if layout == "constructor":
        is_determined &= has_successors and (has_steps or has_episodes) and not is_cyclic
    if not is_determined:
        return
    source = drop_columns({**columns, "steps": columns["steps"] + first_step}, *omitted)
    source = select_rows(source, get_row_order(order, columns))
    if layout == "constructor":
        log = construct_log(source)
    else:
        log = pk.data.transitions(write_source(layout, source, tmp_path_factory.getbasetemp()))
    expected = columns if has_successors else select_rows(columns, ~get_cut_rows(columns))
    assert_same_rows(log, expected, has_steps=not is_cyclic)


def make_two_state_columns():
    """Two states, start state 0, a uniform successor, reward = state, time limit 2: the value is 0.5."""
    first_states = np.tile([0, 0, 1, 1], 10)
    second_states = np.tile([0, 1, 0, 1], 10)
    states = np.column_stack([0 * first_states, first_states]).ravel()
    indices = np.arange(80)
    successors = np.column_stack([first_states, second_states]).ravel()
    columns = states, 0 * states, states, successors, indices < 0, indices % 2 == 1, indices % 2, indices // 2
    return dict(zip(NAMES + LABELS, columns, strict=True))


def test_transitions_keeps_timeouts_that_lead_to_start_state():
    columns = make_two_state_columns()
    assert_same_rows(pk.data.transitions(drop_columns(columns, *LABELS)), columns)


def test_evaluate_uses_starts_of_shuffled_episodes_without_steps(tmp_path):
    columns = make_two_state_columns()
    source = select_rows(drop_columns(columns, "steps"), get_row_order("shuffled", columns))
    pk.save(tmp_path / "log", pk.data.transitions(source))
    log = pk.load(tmp_path / "log")
    assert log.steps is None and log.max_episode_length == 2
    assert_allclose(pk.evaluate(np.ones((2, 1)), log, horizon=2).value, 0.5, atol=0.01)


@pytest.mark.parametrize("state_count", [None, 3])
@pytest.mark.parametrize("omitted", [LABELS, ("steps",), ()])
@pytest.mark.parametrize("fill", [0, -1])
def test_transitions_drops_every_timeout_of_shifted_copy(state_count, omitted, fill):
    columns = make_columns(1, 30, state_count)
    shifted = np.concatenate([columns["observations"][1:], columns["observations"][[fill]]])
    source = drop_columns({**columns, "next_observations": shifted}, *omitted)
    expected = select_rows(columns, ~get_cut_rows(columns))
    assert_same_rows(pk.data.transitions(source), expected)
    if not omitted:
        shuffled = select_rows(source, get_row_order("shuffled", columns))
        assert_same_rows(pk.data.transitions(shuffled), expected)


@pytest.mark.parametrize("order", ["newest first", "interleaved", "shuffled"])
def test_transitions_replaces_copy_shifted_in_wrong_order(order):
    columns = make_columns(2)
    source = select_rows(columns, get_row_order(order, columns))
    frame = pd.DataFrame(source["observations"])
    for shifted in frame.shift(-1), frame.groupby(source["episodes"]).shift(-1):
        log = pk.data.transitions({**source, "next_observations": shifted})
        assert_same_rows(log, select_rows(columns, ~get_cut_rows(columns)))


def test_transitions_distinguishes_shifted_copy_from_real_return_to_start():
    zeros = np.zeros(12)
    steps = np.arange(12) % 3
    source = {"actions": zeros, "rewards": zeros + 1, "terminals": zeros, "timeouts": steps == 2}
    assert len(pk.data.transitions({**source, "observations": zeros, "next_observations": zeros})) == 12
    with pytest.raises(ValueError, match="a start state after every timeout"):
        pk.data.transitions({**source, "observations": steps, "next_observations": (steps + 1) % 3})


@pytest.mark.parametrize("state_count", [None, 3])
def test_constructor_rejects_shifted_copy(state_count):
    columns = make_columns(1, 30, state_count)
    with pytest.raises(ValueError, match="next_observations is a shifted copy"):
        construct_log({**columns, "next_observations": np.roll(columns["observations"], -1, 0)})


def record_vector_environment(name, worker_count, step_count=120, **options):
    """Return time-major columns, and the mask of the rows that only reset their worker."""
    env = gymnasium.make_vec(name, worker_count, "sync", **options)
    env.action_space.seed(0)
    observations = env.reset(seed=0)[0]
    rows = []
    for _ in range(step_count):
        actions = env.action_space.sample()
        successors, rewards, terminals, timeouts, _ = env.step(actions)
        rows.append((observations, actions, rewards, successors, terminals, timeouts))
        observations = successors
    columns = dict(zip(NAMES, map(np.array, zip(*rows, strict=True)), strict=True))
    is_reset = np.vstack([np.zeros(worker_count, bool), (columns["terminals"] | columns["timeouts"])[:-1]])
    indices = np.arange(step_count)[:, None]
    columns["steps"] = indices - 1 - np.maximum.accumulate(np.where(is_reset, indices, -1))
    columns["episodes"] = is_reset.cumsum(0) * worker_count + np.arange(worker_count)
    return {name: np.concatenate(column) for name, column in columns.items()}, is_reset.ravel()


@pytest.mark.parametrize("worker_count", [1, 3])
@pytest.mark.parametrize(
    "env_id, options",
    [
        ("CartPole-v1", {}),
        ("Pendulum-v1", {"max_episode_steps": 20}),
        ("FrozenLake-v1", {}),
        ("FrozenLake-v1", {"max_episode_steps": 3}),
    ],
)
def test_transitions_drops_autoreset_rows(env_id, options, worker_count):
    columns, is_reset = record_vector_environment(env_id, worker_count, **options)
    expected = select_rows(columns, ~is_reset)
    source = drop_columns(columns, *LABELS)
    assert_same_rows(pk.data.transitions(source), expected)
    workers = np.arange(len(is_reset)) % worker_count
    assert_same_rows(pk.data.transitions({**source, "episodes": workers}), expected)
    assert_same_rows(pk.data.transitions(drop_columns(columns, "steps")), expected)
    # A step counter that restarts after each episode end numbers the reset row 0.
    steps = columns["steps"] + (columns["episodes"] >= worker_count)
    assert_same_rows(pk.data.transitions({**source, "steps": steps}), expected)
    with pytest.raises(ValueError, match="auto-reset rows"):
        construct_log(drop_columns(columns, "steps"))
    if worker_count == 1:
        # Without the reset rows, sparse rewards must not suggest that there are any.
        for variant in source, select_rows(source, ~is_reset):
            log = pk.data.transitions(drop_columns(variant, "next_observations"))
            is_known = ~get_cut_rows(expected) & (np.arange(len(expected["steps"])) < (~is_reset).sum() - 1)
            assert_same_rows(log, select_rows(expected, is_known | expected["terminals"]))


def test_transitions_keeps_zero_reward_starts_that_equal_terminal_fill_value():
    states = np.tile([1, 2, 0, 0, 1, 2, 0, 1, 1], 20)
    steps = np.arange(180) % 3
    successors = np.roll(states, -1) * (steps < 2)
    is_last = steps == 2
    columns = dict(zip(NAMES, (states, 0 * states, states, successors, is_last, is_last), strict=True))
    assert_same_rows(pk.data.transitions(columns), {**columns, "steps": steps})


def pad_episodes(columns, kind):
    """Append two rows to each episode that has a terminal."""
    indices = np.arange(len(columns["steps"])).repeat(1 + 2 * columns["terminals"])
    offsets = np.arange(len(indices)) - np.searchsorted(indices, indices)
    padded = select_rows(columns, indices)
    is_padding = offsets > 0
    padded["steps"] += offsets
    padded["rewards"][is_padding], padded["timeouts"][is_padding] = 0, False
    padded["observations"][is_padding] = padded["next_observations"][is_padding]
    if kind == "zeros":
        for name in "observations", "next_observations", "terminals":
            padded[name][is_padding] = 0
    return padded


@pytest.mark.parametrize(
    "kind, omitted",
    [
        *[(kind, omitted) for kind in ("zeros", "terminals") for omitted in [(), ("steps",), ("episodes",)]],
        ("terminals", LABELS),
    ],
)
def test_transitions_drops_rows_after_terminal(kind, omitted):
    columns = make_columns(3)
    source = drop_columns(pad_episodes(columns, kind), *omitted)
    assert_same_rows(pk.data.transitions(source), columns)
    log = pk.data.transitions(drop_columns(source, "next_observations"))
    assert_same_rows(log, select_rows(columns, ~get_cut_rows(columns)))
    if omitted != LABELS:
        with pytest.raises(ValueError, match="padding"):
            construct_log(source)


def build_columns(paths, rewards, is_terminal=False):
    """One episode for each path of observations, with a reward for each of its transitions."""
    rows = [
        (
            path[step],
            0,
            reward,
            path[step + 1],
            is_last and is_terminal,
            is_last and not is_terminal,
            step,
            index,
        )
        for index, (path, path_rewards) in enumerate(zip(paths, rewards, strict=True))
        for step, reward in enumerate(path_rewards)
        for is_last in [step == len(path) - 2]
    ]
    return dict(zip(NAMES + LABELS, map(np.array, zip(*rows, strict=True)), strict=True))


@pytest.mark.parametrize("is_tabular", [False, True])
def test_transitions_keeps_timeouts_of_process_without_resets(is_tabular):
    increments = np.random.default_rng(0).normal(size=201)
    states = (increments > 0).cumsum() % 7 if is_tabular else increments.cumsum()
    columns = build_columns([states[start : start + 6] for start in range(0, 200, 5)], np.ones((40, 5)))
    for omitted in (), LABELS:
        assert_same_rows(pk.data.transitions(drop_columns(columns, *omitted)), columns)


def test_transitions_keeps_zero_reward_first_rows_with_fixed_successor():
    # The rows after the starts are all equal, like the true starts after reset rows.
    paths = [[start, 0, 9, 9] for start in np.random.default_rng(0).integers(1, 9, 40)]
    columns = build_columns(paths, [[0, 1, 1]] * 40, is_terminal=True)
    assert_same_rows(pk.data.transitions(drop_columns(columns, "next_observations", *LABELS)), columns)


def test_transitions_keeps_zero_reward_one_step_episodes():
    is_short = np.random.default_rng(0).random(60) < 0.5
    paths = [[1, 2, 3], *([0, 3] if is_one_step else [1, 2, 3] for is_one_step in is_short)]
    columns = build_columns(paths, [[0] if path[0] == 0 else [1, 1] for path in paths], is_terminal=True)
    for omitted in LABELS, (*LABELS, "next_observations"):
        assert_same_rows(pk.data.transitions(drop_columns(columns, *omitted)), columns)


def test_transitions_keeps_terminal_rows_with_consecutive_steps():
    steps = np.array([0, 1, 0, 0, 0, 1])
    states = np.array([0, 1, 0, 0, 2, 1])
    terminals = np.array([0, 1, 1, 1, 1, 1], bool)
    columns = dict(
        zip(NAMES, (states, 0 * steps, 0 * steps, states + 1, terminals), strict=False), steps=steps
    )
    for read_log in pk.data.transitions, construct_log:
        assert_same_rows(read_log(columns), columns)


def test_transitions_finds_unflagged_timeouts_that_lead_to_start_state():
    paths = np.c_[np.zeros(30, int), np.random.default_rng(0).integers(3, size=(30, 4))]
    columns = build_columns(paths, np.ones((30, 4)))
    assert (paths[:-1, -1] == 0).any()
    assert_same_rows(pk.data.transitions(drop_columns(columns, "timeouts", *LABELS)), columns)


def test_transitions_finds_no_starts_in_episode_shorter_than_time_limit():
    paths = np.random.default_rng(0).normal(size=(3, 11))
    columns = select_rows(build_columns(paths, np.ones((3, 10))), np.arange(30) != 24)
    assert pk.data.transitions(drop_columns(columns, *LABELS)).starts is None


def test_transitions_keeps_last_rows_after_same_step_autoreset():
    columns = make_columns(1, 30)
    columns = select_rows(columns, np.s_[: np.flatnonzero(columns["steps"] == 1)[-1]])
    successors = np.vstack([columns["observations"][1:], columns["next_observations"][-1:]])
    log = pk.data.transitions({**columns, "next_observations": successors})
    assert_same_rows(log, select_rows(columns, ~get_cut_rows(columns)))


def test_transitions_rejects_weak_evidence_of_reset_rows():
    def build_source(episode_count):
        states = np.arange(4 * episode_count - 1) % 4
        return dict(zip(NAMES, (states, 0 * states, states < 3, (states + 1) % 4, states == 2), strict=False))

    assert pk.data.transitions(build_source(20)).steps.tolist() == [0, 1, 2] * 20
    with pytest.raises(ValueError, match=r"may be an auto-reset row.* add steps"):
        pk.data.transitions(build_source(3))
    steps = np.r_[0:3, 0:4, 0:4]
    assert_array_equal(pk.data.transitions({**build_source(3), "steps": steps}).steps, steps)


def test_transitions_rejects_linked_terminals_before_zero_reward_rows():
    # Observations are independent, so only the links at terminals show that the log is not clean.
    rng = np.random.default_rng(0)
    states = rng.integers(5, size=201)
    terminals = np.tile([0, 0, 1, 0, 1], 40)
    source = dict(zip(NAMES, (states[:-1], 0 * terminals, terminals, states[1:], terminals), strict=False))
    source["steps"] = np.tile([0, 1, 2, 0, 1], 40)
    for read_log in pk.data.transitions, construct_log:
        with pytest.raises(
            ValueError, match=r"row 3, which may be an auto-reset.* without next_observations"
        ):
            read_log(source)
    assert_array_equal(pk.data.transitions(drop_columns(source, "next_observations")).steps, source["steps"])


def test_transitions_keeps_first_row_of_concatenated_log_with_reset_rows():
    columns, is_reset = record_vector_environment("FrozenLake-v1", 1, step_count=200)
    # Both copies stop at a terminal, so the second one's first row is where a reset row would be.
    indices = np.tile(np.arange(np.flatnonzero(columns["terminals"])[-1] + 1), 2)
    log = pk.data.transitions(drop_columns(select_rows(columns, indices), "next_observations", *LABELS))
    assert_same_rows(log, select_rows(columns, indices[~is_reset[indices]]))


def concatenate_workers(workers):
    """Concatenate each worker's episodes, with reset rows between them. Also return those rows' mask."""
    parts, is_reset = [], []
    for worker in workers:
        for index, episode in enumerate(worker):
            if index:
                row = select_rows(episode, [0])
                row["observations"] = parts[-1]["next_observations"][-1:]
                row["next_observations"] = episode["observations"][:1]
                row["rewards"][:] = row["terminals"][:] = row["timeouts"][:] = 0
                parts.append(row)
            parts.append(episode)
            is_reset += [True] * (index > 0) + [False] * len(episode["steps"])
    return {name: np.concatenate([part[name] for part in parts]) for name in (*NAMES, "steps")}, np.array(
        is_reset
    )


def build_sparse_episode(path, is_terminal=True):
    return build_columns([path], [np.arange(len(path) - 1) == len(path) - 2], is_terminal)


def assert_drops_only_reset_rows(workers, omitted):
    columns, is_reset = concatenate_workers(workers)
    is_kept = ~is_reset & ~(get_cut_rows(columns) & ("next_observations" in omitted))
    # The logged step counter includes the reset rows. A clean log must be read unchanged.
    logged_steps = np.concatenate(
        [
            np.arange(len(episode["steps"]) + (index > 0))
            for worker in workers
            for index, episode in enumerate(worker)
        ]
    )
    for source in {**columns, "steps": logged_steps}, select_rows(columns, ~is_reset):
        assert_same_rows(pk.data.transitions(drop_columns(source, *omitted)), select_rows(columns, is_kept))


@pytest.mark.parametrize("omitted", [(), ("next_observations",), ("next_observations", "steps")])
@pytest.mark.parametrize("worker_count", [2, 3, 8])
@pytest.mark.parametrize("dynamics", ["deterministic", "random start", "self-loop", "continuous"])
def test_transitions_drops_only_reset_rows_of_concatenated_workers(dynamics, worker_count, omitted):
    rng = np.random.default_rng(0)

    def sample_path():
        return {
            "deterministic": np.arange(5),
            "random start": np.arange(rng.integers(3), 6),
            "self-loop": np.r_[
                0, np.arange(length := rng.integers(2, 5)).repeat(rng.geometric(0.5, length)), 10 + length
            ],
            "continuous": rng.normal(1, 0.1, rng.integers(4, 8)).cumsum(),
        }[dynamics]

    workers = [
        [build_sparse_episode(sample_path()) for _ in range(30 + index)] for index in range(worker_count)
    ]
    assert_drops_only_reset_rows(workers, omitted)


def test_transitions_finds_worker_start_from_time_limit():
    # Every observation is 0, 1 or 2, and the second worker's first two are the start state.
    rng = np.random.default_rng(0)
    paths = [np.append(0, rng.integers(3, size=4)) for _ in range(70)]
    paths[30][1] = 0
    episodes = [build_sparse_episode(path, is_terminal=False) for path in paths]
    assert_drops_only_reset_rows([episodes[:30], episodes[30:]], ("next_observations",))


def test_transitions_finds_worker_start_from_equal_row_counts():
    # The third worker's first row has no reward. Each state can be a start and a final observation.
    rng = np.random.default_rng(0)
    paths = [(rng.integers(4) + np.arange(4)) % 4 for _ in range(90)]
    rewards = np.ones((90, 3))
    rewards[60, 0] = 0
    episodes = [
        build_columns([path], [row], is_terminal=True) for path, row in zip(paths, rewards, strict=True)
    ]
    assert_drops_only_reset_rows([episodes[:30], episodes[30:60], episodes[60:]], ("next_observations",))


def test_transitions_drops_reset_rows_that_repeat_last_observation():
    # As in Blackjack, the last action keeps the observation, and 30% of the first rows have no reward.
    rng = np.random.default_rng(0)
    paths = [
        [state, state + 1, state + 1] if index % 10 < 3 else [state, state]
        for index, state in enumerate(rng.integers(9, size=200))
    ]
    assert_drops_only_reset_rows([list(map(build_sparse_episode, paths))], ("next_observations", "steps"))


def test_transitions_keeps_one_step_episodes_of_shifted_copy():
    rng = np.random.default_rng(0)
    paths = [rng.normal(size=length + 1) for length in [3, 1, 2, 1, 1, 4] * 5]
    columns = build_columns(paths, [np.ones(len(path) - 1) for path in paths], is_terminal=True)
    source = {**drop_columns(columns, *LABELS), "next_observations": np.roll(columns["observations"], -1)}
    assert_same_rows(pk.data.transitions(source), columns)


def make_short_episodes(final_offset):
    """Episodes of one to three steps over 30 states, with reward 1, that end in `state + final_offset`."""
    rng = np.random.default_rng(0)
    paths = [rng.integers(30, size=length + 1) for length in rng.integers(1, 4, 60)]
    for path in paths:
        path[-1] += final_offset
    return build_columns(paths, [np.ones(len(path) - 1) for path in paths], is_terminal=True)


@pytest.mark.parametrize("omitted", [LABELS, (*LABELS, "next_observations")])
def test_transitions_separates_unlabelled_padding_from_one_step_episodes(omitted):
    columns = make_short_episodes(final_offset=30)
    assert_same_rows(pk.data.transitions(drop_columns(pad_episodes(columns, "terminals"), *omitted)), columns)
    # Row by row, padding at a state that valid rows also visit is indistinguishable from one-step episodes.
    with pytest.raises(ValueError, match="may be padding or one-step episodes"):
        pk.data.transitions(drop_columns(pad_episodes(make_short_episodes(0), "terminals"), *omitted))


def test_transitions_drops_padding_of_single_state_log_with_steps():
    columns = build_columns([[0, 0]] * 5, np.ones((5, 1)), is_terminal=True)
    assert_same_rows(pk.data.transitions(pad_episodes(columns, "zeros")), columns)


def test_transitions_keeps_shuffled_rows_that_resemble_padding():
    # The rows of episode 0 are swapped, and episode 1 shows that early terminals are not padded.
    columns = build_columns([[1, 1, 1], [2, 3], [4, 5, 6]], [[0, 1], [1], [1, 1]], is_terminal=True)
    source = select_rows(drop_columns(columns, "steps"), [1, 2, 3, 0, 4])
    assert len(pk.data.transitions(source)) == 5


def test_transitions_rejects_descending_episodes_without_flags():
    columns = build_columns(np.arange(20).reshape(5, 4), np.ones((5, 3)))
    source = select_rows(drop_columns(columns, "steps", "timeouts", "next_observations"), np.s_[::-1])
    with pytest.raises(ValueError, match="newest first"):
        pk.data.transitions(source)


def test_transitions_finds_time_limit_of_concatenated_logs():
    paths = list(np.c_[np.zeros(40, int), np.random.default_rng(0).integers(3, size=(40, 4))])
    paths[20] = np.array([0, 1, 2, 1])
    columns = build_columns(paths, [np.ones(len(path) - 1) for path in paths])
    assert_same_rows(pk.data.transitions(drop_columns(columns, "timeouts", *LABELS)), columns)


def test_transitions_finds_no_starts_in_tabular_log_with_gaps():
    rng = np.random.default_rng(0)
    paths = [np.append(0, rng.integers(1, 9, length)) for length in rng.integers(3, 9, 100)]
    columns = build_columns(paths, [np.ones(len(path) - 1) for path in paths], is_terminal=True)
    source = select_rows(drop_columns(columns, *LABELS), rng.random(len(columns["steps"])) < 0.9)
    assert pk.data.transitions(source).starts is None


def test_transitions_splits_worker_labels_and_row_counters():
    columns = make_columns(4)
    counter = np.arange(len(columns["steps"]))
    for labels in {"episodes": columns["episodes"] // 4}, {"steps": counter}, {"steps": counter + 500}:
        assert_same_rows(pk.data.transitions(drop_columns(columns, *LABELS) | labels), columns)
    assert_same_rows(construct_log({**columns, "steps": counter}), columns)


def test_transitions_leaves_undetermined_starts_unknown():
    columns = make_columns(5, 60)
    with_gaps = select_rows(columns, np.arange(len(columns["steps"])) % 7 != 3)
    two_state_columns = make_two_state_columns()
    shuffled = select_rows(two_state_columns, get_row_order("shuffled", two_state_columns))
    for source in with_gaps, shuffled:
        log = pk.data.transitions(drop_columns(source, *LABELS))
        assert log.starts is None and len(log) == len(source["steps"])
    for source in with_gaps, shuffled:
        assert "don't form one path" in construct_log(drop_columns(source, "steps")).explain_missing_starts()
    assert (
        "smallest is 2"
        in construct_log(
            {**two_state_columns, "steps": two_state_columns["steps"] + 2}
        ).explain_missing_starts()
    )


@pytest.mark.parametrize(
    "order, omitted, message",
    [("shuffled", ("steps",), "out of order"), ("newest first", LABELS, "newest first")],
)
def test_transitions_rejects_unordered_rows_without_successors(order, omitted, message):
    columns = drop_columns(make_columns(6), "next_observations")
    with pytest.raises(ValueError, match=message):
        pk.data.transitions(drop_columns(select_rows(columns, get_row_order(order, columns)), *omitted))


def test_traced_constructor_finds_no_starts_in_shuffled_episodes():
    columns = drop_columns(make_columns(7), "steps")
    find_starts = jax.jit(
        lambda c: pk.Transitions(*map(c.get, NAMES[:5]), action_space=2, episodes=c["episodes"]).starts
    )
    assert_array_equal(find_starts(columns), make_columns(7)["steps"] == 0)
    assert not find_starts(select_rows(columns, get_row_order("shuffled", make_columns(7)))).any()


@pytest.mark.parametrize(
    "convert",
    [
        lambda column: column,
        lambda column: column.astype("Int64"),
        lambda column: column.astype("Int64").to_numpy(object),
        lambda column: [None if np.isnan(entry) else entry for entry in column],
        lambda column: np.ma.masked_equal(column.fillna(-999).to_numpy(int), -999),
    ],
)
def test_transitions_accepts_missing_successors_at_episode_ends(convert):
    columns = make_columns(8, state_count=20)
    shifted = pd.Series(columns["observations"]).groupby(columns["episodes"]).shift(-1)
    source = {**drop_columns(columns, "timeouts", "steps"), "next_observations": convert(shifted)}
    is_known = ~get_cut_rows(columns)
    expected = select_rows(columns, is_known)
    assert_same_rows(pk.data.transitions(source), expected)
    assert_same_rows(construct_log({**expected, "next_observations": convert(shifted[is_known])}), expected)
    with pytest.raises(ValueError, match=r"next_observations is missing .* not terminal"):
        construct_log(source)
    shifted[0] = np.nan
    with pytest.raises(ValueError, match=r"next_observations is missing \(NaN or masked\) at row 0"):
        pk.data.transitions({**source, "next_observations": convert(shifted)})


def test_transitions_matches_next_observations_by_column_name():
    columns = make_columns(9)
    frames = {name: pd.DataFrame(columns[name], columns=["x", "y"]) for name in NAMES[:4:3]}
    log = pk.data.transitions(
        {**columns, **frames, "next_observations": frames["next_observations"][["y", "x"]]}
    )
    assert_same_rows(log, columns)
    assert log.column_names == ("x", "y")
    with pytest.raises(ValueError, match=r"next_observations has the keys \['x', 'z'\]"):
        parts = dict(frames["observations"])
        pk.data.transitions({**columns, "observations": parts, "next_observations": {"x": 0, "z": 0}})


class StructColumn:
    """The interface of a polars struct Series, which NumPy converts in the order of its fields."""

    def __init__(self, frame):
        self.frame = frame
        self.dtype = types.SimpleNamespace(fields=list(frame))
        self.struct = types.SimpleNamespace(unnest=lambda: frame)

    def __array__(self, dtype=None, copy=None):
        return self.frame.to_numpy(dtype)


@pytest.mark.parametrize("convert", [StructColumn, pd.DataFrame])
def test_transitions_matches_struct_fields_by_name(convert):
    columns = make_columns(9)
    observations, successors = (pd.DataFrame(columns[name], columns=["x", "y"]) for name in NAMES[:4:3])
    structs = {"observations": convert(observations), "next_observations": convert(successors[["y", "x"]])}
    for read_log in pk.data.transitions, construct_log:
        assert_same_rows(log := read_log(columns | structs), columns)
        assert log.column_names == ("x", "y")
    nested = {name: {"position": struct} for name, struct in structs.items()}
    assert_same_rows(pk.data.transitions(columns | nested), columns)


def test_transitions_rejects_missing_episode_label():
    columns = make_columns(9)
    with pytest.raises(ValueError, match="episodes is missing"):
        construct_log({**columns, "episodes": np.ma.masked_equal(columns["episodes"], 3)})


def test_constructor_rejects_more_states_than_stated():
    with pytest.raises(ValueError, match="states=2 requires"):
        pk.Transitions([0, 1, 2], [0] * 3, [0] * 3, [0] * 3, [0] * 3, states=2)


@pytest.mark.parametrize("read_log", [pk.data.transitions, construct_log])
@pytest.mark.parametrize("name", NAMES[1:5] + LABELS)
def test_transitions_rejects_permuted_index_and_masked_entry(read_log, name):
    columns = make_columns(9, state_count=20)
    series = {key: pd.Series(column) for key, column in columns.items()}
    with pytest.raises(ValueError, match=f"{name[:7]}.* have different indexes"):
        read_log({**series, name: series[name][::-1]})
    with pytest.raises(ValueError, match=f"{name[:7]}.*masked"):
        read_log({**columns, name: np.ma.array(columns[name], mask=columns["steps"] == 0)})


def test_transitions_checks_each_part_of_mapping_observations():
    columns = drop_columns(make_columns(9, state_count=20), "next_observations")
    states = pd.Series(columns["observations"])
    with pytest.raises(ValueError, match="different indexes"):
        pk.data.transitions({**columns, "observations": {"x": states, "y": states[::-1]}})
    with pytest.raises(ValueError, match=r"observations\['y'\] has masked entries"):
        pk.data.transitions({**columns, "observations": {"x": states, "y": np.ma.masked_equal(states, 0)}})


def test_constructor_accepts_offset_index_of_next_observations():
    states = pd.Series([0, 1, 2])
    zeros = [0, 0]
    log = pk.Transitions(states[:-1], zeros, zeros, states[1:], zeros)
    assert log.next_observations.ravel().tolist() == [1, 2]
