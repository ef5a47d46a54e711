"""Statistical tests on a log's rows: links, Bayes factors, padding and auto-reset rows.

A hypothesis states which observations are drawn from the start distribution and which from the dynamics. Both
are unknown: categorical under a Dirichlet prior if observations recur, and otherwise Gaussian.

Each decision is made for the whole log, because any single row could be a valid transition.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int, Shaped

from pkjax._src.core.rows import find_unique_rows

# Observations are equal within this fraction of each column's range, which allows for `x + (y - x)`.
_RELATIVE_TOLERANCE = 1e-6
# Thresholds on the log Bayes factor against the hypothesis that every row is a transition. Between them the
# log is ambiguous, which is an error.
AMBIGUOUS_LOG_ODDS = np.log(30)
DECISIVE_LOG_ODDS = np.log(2000)
# The prior log odds that a log's episodes are consecutive parts of one trajectory, with no resets.
CONTINUING_LOG_ODDS = np.log(0.02)
_DIRICHLET_CONCENTRATIONS = np.array([[0.01], [0.3], [3], [30], [1e4]])
_LIKELIHOOD_SAMPLE_SIZE = 2048
# Fewer rows than this can repeat a recurring observation by coincidence.
_MIN_REPEATS = 10
# Fewer reset rows than this don't determine the set of start states or of terminal states.
_MIN_RESET_ROWS = 5

# Host arrays with one entry per row.
Mask = Bool[np.ndarray, " _"]
Labels = Int[np.ndarray, " _"]
Rows = Float[np.ndarray, "_ d"]


def as_slice(indices: Labels | slice, row_count: int) -> Labels | slice:
    """Return a slice if `indices` selects every row in order, so that indexing copies nothing."""
    is_identity = not isinstance(indices, slice) and np.array_equal(indices, np.arange(row_count))
    return slice(None) if is_identity else indices


class LogRows(NamedTuple):
    """The columns of a log. Row i is linked to row j if its next observation is the observation of row j."""

    observations: Rows
    actions: Shaped[np.ndarray, "n *k"]
    rewards: Float[np.ndarray, " n"]
    next_observations: Rows | None
    terminated: Mask
    truncated: Mask

    @property
    def is_ended(self) -> Mask:
        return self.terminated | self.truncated

    def select_rows(self, indices: Labels | slice) -> "LogRows":
        indices = as_slice(indices, len(self.rewards))
        columns: list[Any] = [None if column is None else column[indices] for column in self]
        return LogRows._make(columns)

    def find_links(self, lag: int = 1) -> Mask:
        """Return whether each row i is linked to row i + `lag`; all True if `next_observations` is None."""
        if self.next_observations is None:
            return np.ones(len(self.rewards) - lag, bool)
        return compare_rows(self.next_observations[:-lag], self.observations[lag:])


def _match_precision(left: Rows, right: Rows) -> tuple[Rows, Rows]:
    return (left, right) if left.dtype == right.dtype else (left.astype(np.float32), right.astype(np.float32))


def compare_rows(left: Rows, right: Rows) -> Mask:
    """Return whether each row of `left` equals that of `right`, to rounding."""
    left, right = _match_precision(left, right)
    # A sample of the rows gives the scale.
    scale = np.ptp(right[:: len(right) // 61 + 1], axis=0) if len(right) else 0
    difference = np.subtract(left, right, order="F")
    return (np.abs(difference, out=difference) <= _RELATIVE_TOLERANCE * scale).all(1)


def label_rows(left: Rows, right: Rows) -> tuple[Labels, Labels]:
    """Return integer labels for the rows of both arrays, equal where the rows are."""
    labels = find_unique_rows(np.vstack(_match_precision(left, right)))[1]
    return labels[: len(left)], labels[len(left) :]


def find_members(points: Rows, table: Rows) -> Mask:
    """Return whether each of `points` is a row of `table`."""
    return np.isin(*label_rows(points, table)) if len(points) else np.zeros(0, bool)


def is_coincidence(left: Rows, right: Rows, margin: float = 0, significance_level: float = 1e-3) -> bool:
    """Return whether a random pairing explains the equal rows of `left` and `right`, by a binomial test.

    It is also True if the mismatch rate exceeds `1 - margin` times that of a random pairing.
    """
    left, right = label_rows(left, right)
    match_rate = np.bincount(right, minlength=left.max() + 1)[left].mean() / len(right)
    if (left != right).mean() > (1 - margin) * (1 - match_rate):
        return True
    return scipy.special.bdtrc((left == right).sum() - 1, len(left), match_rate) > significance_level


def is_continuous(observations: Rows) -> bool:
    """Return whether observations almost never recur, so that an equality between two is no coincidence."""
    sample = observations[:512]
    hashes = np.sort((sample - sample[0]) @ np.cos(np.arange(sample.shape[1])))
    repeat_count = int((hashes[1:] == hashes[:-1]).sum())
    return repeat_count <= 0.05 * len(sample) and bool((sample != sample.round()).any())


def resembles_starts(points: Rows, starts: Rows) -> bool:
    """Return whether most `points` equal the modal start, or lie within one width of the starts' range."""
    if (starts == (mode := np.median(starts, 0))).all(1).mean() >= 0.8:
        return (points == mode).all(1).mean() >= 0.5
    low, high = starts.min(0), starts.max(0)
    return ((points >= low - (high - low)) & (points <= high + (high - low))).all(1).mean() >= 0.8


class RowHypothesis(NamedTuple):
    """The rows whose observation is a start, and those whose next one is from the dynamics or a reset."""

    is_start: Mask
    is_transition: Mask
    is_reset: Mask


def _score_categories(groups: Labels, outcomes: Labels, outcome_count: int) -> float:
    """Return the log marginal likelihood of `outcomes`, with one distribution for each of `groups`."""

    def sum_log_rising_factorials(bases: np.ndarray, keys: np.ndarray) -> np.ndarray:
        counts = np.unique(keys, return_counts=True)[1]
        return (scipy.special.gammaln(bases + counts) - scipy.special.gammaln(bases)).sum(1)

    scores = sum_log_rising_factorials(
        _DIRICHLET_CONCENTRATIONS / outcome_count, groups * outcome_count + outcomes
    )
    return np.logaddexp.reduce(scores - sum_log_rising_factorials(_DIRICHLET_CONCENTRATIONS, groups))


def _score_columns(values: Rows) -> Float[np.ndarray, " d"]:
    """Return each column's penalized Gaussian log-likelihood, for standardized observations."""
    if not (row_count := len(values)):
        return np.zeros(values.shape[1])
    return -row_count / 2 * np.log(values.var(0) + row_count**-2.0) - np.log(row_count)


def score_hypotheses(rows: LogRows, *hypotheses: RowHypothesis) -> list[float]:
    """Return each hypothesis's log-likelihood. Rows that are plain transitions in all are subsampled."""
    is_sampled = np.any([hypothesis.is_start | ~hypothesis.is_transition for hypothesis in hypotheses], 0)
    is_sampled[:: len(is_sampled) // _LIKELIHOOD_SAMPLE_SIZE + 1] = True
    sample = rows.select_rows(indices := np.flatnonzero(is_sampled))
    assert sample.next_observations is not None
    masks = [[mask[indices] for mask in hypothesis] for hypothesis in hypotheses]
    if is_continuous(rows.observations):
        values = np.stack([sample.observations, sample.next_observations]).astype(float)
        scales = values.std((0, 1))
        sources, targets = values[..., scales > 0] / scales[scales > 0]

        def score_starts(is_start: Mask, is_reset: Mask) -> float:
            return _score_columns(np.vstack([sources[is_start], targets[is_reset]])).sum()

        def score_transitions(mask: Mask) -> float:
            # Either the next observation or the increment is independent of the observation.
            return np.maximum(_score_columns(targets[mask]), _score_columns((targets - sources)[mask])).sum()

    else:
        source_labels, target_labels = label_rows(sample.observations, sample.next_observations)
        state_count = max(source_labels.max(), target_labels.max()) + 1
        actions = sample.actions * (not (sample.actions % 1).any())
        pairs = find_unique_rows(np.c_[source_labels, actions, sample.terminated])[1]

        def score_starts(is_start: Mask, is_reset: Mask) -> float:
            starts = np.append(source_labels[is_start], target_labels[is_reset])
            return _score_categories(0 * starts, starts, state_count)

        def score_transitions(mask: Mask) -> float:
            return _score_categories(pairs[mask], target_labels[mask], state_count)

    # Hypotheses with equal `is_transition` share that term.
    distinct_masks = {mask.tobytes(): mask for _, mask, _ in masks}
    transition_scores = {key: score_transitions(mask) for key, mask in distinct_masks.items()}
    return [
        score_starts(is_start, is_reset) + transition_scores[is_transition.tobytes()]
        for is_start, is_transition, is_reset in masks
    ]


def find_rows_after_end(rows: LogRows, is_first: Mask) -> Mask:
    """Return whether a terminal or timeout precedes each row since the last `is_first`, in time order."""
    end_counts = rows.is_ended.cumsum() - rows.is_ended
    return end_counts > np.maximum.accumulate(np.where(is_first, end_counts, 0))


def count_unpadded_terminals(rows: LogRows, is_first: Mask, is_tail: Mask) -> int:
    """Count the episodes that stop at their terminal but are shorter than every one with `is_tail` rows."""
    last_indices = np.flatnonzero(np.append(is_first[1:], True))
    lengths = np.diff(last_indices, prepend=-1)
    return int((rows.terminated[last_indices] & (lengths < lengths[is_tail[last_indices]].min()))[:-1].sum())


def is_padding(rows: LogRows, is_tail: Mask) -> bool:
    """Return whether the `is_tail` rows, which follow the end of their labelled episode, are padding."""
    indices = np.flatnonzero(is_tail)
    has_no_reward = not rows.rewards[indices].any()
    if rows.terminated[indices].all():
        # In a log of one-step episodes every row is terminal.
        return not rows.is_ended.all() or (
            has_no_reward and bool(rows.rewards.any()) and len(indices) >= _MIN_REPEATS
        )
    if rows.next_observations is not None:
        is_stationary = compare_rows(rows.observations[indices], rows.next_observations[indices])
        # The first row of a tail may move from the final observation to the fill value, or be a reset row.
        is_entry = ~is_tail[indices - 1] & rows.find_links()[indices - 1]
        return has_no_reward and bool((is_stationary | is_entry | rows.terminated[indices]).all())
    inner_indices = indices[is_tail[indices - 1]]
    is_constant = (rows.observations[inner_indices] == rows.observations[inner_indices - 1]).all()
    return has_no_reward and len(inner_indices) > 0 and bool(is_constant)


def find_repeated_terminals(rows: LogRows, is_start: Mask) -> Mask:
    """Return the apparent starts that were recorded after a terminal while its flag stayed set.

    `rows` is in time order, without labels. Unlike one-step episodes, such rows continue from the last one.
    """
    indices = np.flatnonzero(is_start[1:] & rows.terminated[:-1]) + 1
    is_repeat = np.zeros_like(is_start)
    if not (is_terminal := rows.terminated[indices]).any() or rows.is_ended.all():
        return is_repeat
    # A shifted copy links every terminal to the following row, so its links are no evidence.
    is_linked = rows.find_links()[indices - 1][~is_terminal]
    successors = rows.next_observations if 2 * is_linked.sum() <= len(is_linked) else None
    has_final_observations = successors is not None
    final_observations = (rows.observations if successors is None else successors)[indices - 1]
    is_unique = is_continuous(rows.observations[~rows.terminated])
    is_candidate = is_terminal & ((rows.rewards[indices] == 0) | (is_unique and has_final_observations))
    is_repeat[indices] = is_candidate & compare_rows(final_observations, rows.observations[indices])
    if not (repeat_count := is_repeat.sum()):
        return is_repeat
    if not has_final_observations:
        # The first row of a run holds the final observation, which only the second row identifies.
        is_repeat[indices] |= is_candidate & np.append(is_repeat, False)[indices + 1]
    repeats = rows.observations[is_repeat]
    is_other = ~(rows.terminated if is_unique else is_repeat)
    is_absorbing = not find_members(repeats, rows.observations[is_other]).any()
    is_frequent = is_absorbing and repeat_count >= _MIN_REPEATS
    # One-step episodes from a single state resemble padding, but don't fill blocks of equal length.
    is_regular = not np.ptp(np.diff(np.flatnonzero(np.append(is_start & ~is_repeat, True))))
    if (is_absorbing and is_unique) or (is_frequent and (is_regular or np.ptp(repeats, axis=0).any())):
        return is_repeat
    is_common = 2 * (is_repeat[1:] > is_repeat[:-1]).sum() > (rows.terminated & ~is_repeat).sum()
    if (is_frequent and has_final_observations) or (
        is_common and not is_coincidence(final_observations, rows.observations[indices])
    ):
        raise ValueError(
            f"{len(repeats)} rows after a terminal row have terminals set and reward 0, and may be padding "
            "or one-step episodes; add steps or episodes"
        )
    return np.zeros_like(is_start)


def _find_discontinuities(
    rows: LogRows, ends: Labels, candidates: Labels, followers: Labels, sample: Labels
) -> Mask:
    """Return the `candidates` that no transition reaches from `ends`, though one leads to their follower.

    The rows in `sample` are transitions, and give the range of the observations' increments.
    """
    increments = rows.observations[followers[sample]] - rows.observations[sample]
    center, width = (increments.min(0) + increments.max(0)) / 2, np.ptp(increments, axis=0)
    is_entered, is_exited = (
        (abs(rows.observations[followers[indices]] - rows.observations[indices] - center) <= width).all(1)
        for indices in (ends, candidates)
    )
    # The last increment of an episode may differ from the others, as when final observations are clipped.
    flags = rows.terminated[ends].astype(int)
    is_regular = 4 * np.bincount(flags, is_entered) >= np.bincount(flags)
    return ~is_entered & is_exited & is_regular[flags]


def _find_initial_states(
    rows: LogRows, ends: Labels, candidates: Labels, followers: Labels, sample: Labels, is_first: Mask
) -> Mask:
    """Return the `candidates` at a start state that are not a final observation followed by a start state."""
    groups = candidates, followers[candidates], np.flatnonzero(is_first)
    labels = find_unique_rows(rows.observations[np.concatenate(groups)])[1]
    sources, targets, firsts = np.split(labels, [len(candidates), 2 * len(candidates)])
    # A candidate that is not at a start state must be a reset row, so its follower is at one.
    is_at_start = np.isin(sources, firsts)
    is_at_start = np.isin(sources, np.append(firsts, targets[~is_at_start]))
    start_counts = np.bincount(targets[~is_at_start], minlength=labels.max() + 1)
    # A start state that occurs once indicates that others are unobserved (the Good-Turing estimate).
    if start_counts.sum() < max(_MIN_RESET_ROWS, len(candidates) / 4) or (start_counts == 1).any():
        return np.zeros_like(is_at_start)
    start_counts[firsts] += 1
    is_at_start = start_counts[sources] > 0
    is_initial = is_at_start & (start_counts[targets] == 0)
    # If the terminal states have no transitions, no terminal row leads to a start state.
    is_terminal = rows.terminated[ends]
    terminal_states = rows.observations[candidates[is_terminal & ~is_at_start]]
    if (
        rows.next_observations is None
        and len(terminal_states) >= max(_MIN_RESET_ROWS, is_terminal.sum() / 2)
        and not find_members(terminal_states, rows.observations[np.append(ends, sample)]).any()
    ):
        # An action that ends the episode may leave the observation unchanged.
        is_changed = (rows.observations[ends] != rows.observations[candidates]).any(1)
        is_initial |= is_at_start & is_terminal & is_changed
    return is_initial


def _find_worker_starts(
    rows: LogRows, steps: Labels, episodes: Labels, followers: Labels, ends: Labels, is_first: Mask
) -> Mask:
    """Return which followers of `ends` begin a concatenated worker's rows, if the others are reset rows.

    `is_first` marks the rows that are already known to do so.
    """
    row_count, candidates = len(steps), followers[ends]
    sample = np.arange(0, row_count, row_count // _LIKELIHOOD_SAMPLE_SIZE + 1)
    sample = sample[(steps[sample] > 0) & (followers[sample] >= 0) & (steps[followers[sample]] > 0)]
    has_follower = (followers[candidates] >= 0) & (steps[followers[candidates]] > 0)
    is_worker_start = np.zeros_like(has_follower)
    arguments = rows, ends[has_follower], candidates[has_follower], followers, sample
    if not is_continuous(rows.observations):
        is_worker_start[has_follower] = _find_initial_states(*arguments, is_first)
    if (
        rows.next_observations is None
        and len(sample) >= _MIN_REPEATS
        and is_continuous(rows.observations[candidates])
    ):
        is_worker_start[has_follower] |= _find_discontinuities(*arguments)
    # Without a reset row, an episode reaches the time limit one row earlier.
    timeouts = np.flatnonzero(rows.truncated & (followers >= 0))
    deficits = steps.max() - steps[timeouts]
    if deficits.max(initial=0) == 1 and 4 * (deficits == 0).sum() >= len(deficits):
        is_worker_start |= np.isin(episodes[candidates], episodes[timeouts[deficits == 1]])
    return is_worker_start


def _find_worker_boundaries(is_worker_start: Mask) -> Mask:
    """Return every worker's first row, if most of them show that the workers have equal row counts."""
    indices = np.flatnonzero(is_worker_start)
    worker_row_count = np.gcd.reduce(indices, initial=len(is_worker_start))
    is_boundary = np.zeros_like(is_worker_start)
    is_boundary[::worker_row_count] = 2 * len(indices) * worker_row_count > len(is_worker_start)
    return is_boundary


def _score_worker_starts(is_worker_start: Mask) -> float:
    """Return the log prior of this subset: `(count + 1) ** -2`, divided among the subsets of equal size."""
    count, total = np.count_nonzero(is_worker_start), len(is_worker_start)
    return scipy.special.betaln(count + 1, total - count + 1) + np.log((total + 1) / (count + 1) ** 2)


def find_reset_rows(
    rows: LogRows, steps: Labels, episodes: Labels, followers: Labels, has_steps: bool
) -> Mask:
    """Return the rows that gymnasium's next-step auto-reset wrote, or raise if the log is ambiguous.

    Such a row follows each episode's end, has reward 0 and no flag, and moves from the final observation to
    the next episode's first. So does a true first row with a sparse reward and shifted next observations.
    `followers` holds the index of the row that each row's worker recorded next, or -1.
    """
    is_start = steps == 0
    no_rows = np.zeros(len(steps), bool)
    # Without timeouts, the longest episodes reached the time limit. The first has no reset row.
    is_end = rows.is_ended if rows.truncated.any() else rows.is_ended | (steps >= steps.max() - 1)
    end_indices = np.flatnonzero(is_end & (followers >= 0))
    end_indices = end_indices[is_start[followers[end_indices]]]
    candidates = followers[end_indices]
    is_reset_like = (rows.rewards == 0) & ~rows.is_ended
    is_match = is_reset_like[candidates]
    if rows.next_observations is not None:
        is_match &= compare_rows(rows.next_observations[end_indices], rows.observations[candidates])
    if 2 * is_match.sum() <= len(end_indices):
        return no_rows
    has_fixed_start = (rows.observations[is_start] == rows.observations[candidates[0]]).all()
    is_boundary = no_rows
    if not has_fixed_start:
        is_first = is_start.copy()
        is_first[candidates[is_match]] = False
        ends = end_indices[is_match]
        is_first[followers[ends]] = _find_worker_starts(rows, steps, episodes, followers, ends, is_first)
        is_boundary = _find_worker_boundaries(is_first)
        is_match &= ~(is_first | is_boundary)[candidates]
        if not is_match.any():
            return no_rows
    is_end, is_reset = no_rows.copy(), no_rows.copy()
    is_end[end_indices[is_match]] = is_reset[candidates[is_match]] = True
    is_first = is_start.copy()
    is_first[candidates] = False
    # A worker's first episode has no reset row. Compare it with the others, with and without their first row.
    second_indices = followers[is_reset & (followers >= 0)]
    reset_like_count, other_count = np.bincount(~is_reset_like[second_indices], minlength=2) + 0.5
    odds = np.where(is_reset_like[is_first], reset_like_count / (len(second_indices) + 0.5), 2 * other_count)
    log_odds = np.log(odds).sum()
    last_indices = np.flatnonzero(rows.truncated if rows.truncated.any() else rows.terminated)
    lengths = steps[last_indices[np.isin(episodes[last_indices], episodes[is_reset])]]
    if len(lengths) and not np.ptp(lengths):
        deficits = lengths[0] - steps[last_indices[np.isin(episodes[last_indices], episodes[is_first])]]
        log_odds += ((deficits == 1).sum() - (deficits == 0).sum()) * np.log(2 * len(lengths) + 1)
    if log_odds <= 0 and has_fixed_start:
        return no_rows
    is_first = is_start & ~is_reset
    if rows.next_observations is None:
        is_known = (followers >= 0) & ~is_first[followers]
        rows = rows._replace(next_observations=rows.observations.take(followers, axis=0))
        is_linked = False
    else:
        is_known = ~no_rows
        is_linked = not is_coincidence(rows.next_observations[end_indices], rows.observations[candidates])
    # The partial scores omit the start of each worker's first episode.
    reset_score, partial_reset_score, plain_score, partial_plain_score, continuing_score = score_hypotheses(
        rows,
        *(RowHypothesis(starts, is_known & ~is_reset, is_known & is_reset) for starts in (is_first, no_rows)),
        *(RowHypothesis(starts, is_known & ~is_end, no_rows) for starts in (is_start, is_reset)),
        RowHypothesis(is_first, is_known, no_rows),
    )
    # The first rows must not favor `plain_score`, since the other terms assume Markov dynamics.
    first_log_odds = log_odds + (reset_score - partial_reset_score) - (plain_score - partial_plain_score)
    # Independent starts would not repeat the previous episode's last observation.
    is_refuted = first_log_odds < -1 and (
        first_log_odds < -AMBIGUOUS_LOG_ODDS
        or reset_score <= plain_score
        or is_coincidence(rows.observations[is_end], rows.observations[followers[is_end]])
    )
    # Linked terminals exclude a process without resets, and leave reset rows or a shifted copy.
    has_terminals = is_linked and rows.terminated[end_indices].any()
    continuing_score += -np.inf if has_terminals else CONTINUING_LOG_ODDS
    # The other candidates must be the first rows of concatenated workers. A process without resets needs
    # workers too, except at the candidates that have a reward or a flag, which must be few.
    worker_score = _score_worker_starts(~is_match[(is_reset_like & ~is_boundary)[candidates]])
    penalty = np.count_nonzero(~is_reset_like[candidates]) * np.log(4 * len(end_indices))
    net_log_odds = log_odds + reset_score - max(plain_score - worker_score, continuing_score) - penalty
    log_odds += reset_score - max(plain_score, continuing_score)
    if net_log_odds >= DECISIVE_LOG_ODDS and not is_refuted:
        return is_reset
    threshold = -AMBIGUOUS_LOG_ODDS if has_terminals else AMBIGUOUS_LOG_ODDS
    if (is_linked and log_odds >= threshold) or (net_log_odds >= threshold and not (has_steps or is_refuted)):
        remedy = "read the log without next_observations" if is_linked else "add steps"
        raise ValueError(
            f"rewards is 0 after each episode's end, first in row {is_reset.argmax()}, which may be an "
            f"auto-reset row or a first transition; drop such rows if they are resets, or else {remedy}"
        )
    return no_rows
