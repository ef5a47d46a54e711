"""Infer a log's episode boundaries, and detect `next_observations` shifted across them.

A shifted copy holds the next episode's start after a timeout. A row-by-row test would also drop valid rows
that lead to a start state, and so bias the transition probabilities.
"""

from typing import NamedTuple

import numpy as np

from pkjax._src.logs.row_order import (
    RowOrder,
    count_from_first,
    find_changes,
    find_followers,
    order_by_episodes,
    order_by_links,
    order_by_steps,
    order_unlabelled_rows,
    order_unlinked_rows,
)
from pkjax._src.logs.row_statistics import (
    AMBIGUOUS_LOG_ODDS,
    CONTINUING_LOG_ODDS,
    Labels,
    LogRows,
    Mask,
    RowHypothesis,
    as_slice,
    compare_rows,
    count_unpadded_terminals,
    find_members,
    find_repeated_terminals,
    find_reset_rows,
    find_rows_after_end,
    is_continuous,
    is_padding,
    resembles_starts,
    score_hypotheses,
)

# The number of flagged episodes needed to distinguish an unflagged start from a gap in the log.
_MIN_REFERENCE_STARTS = 10
_LINK_SAMPLE_SIZE = 512
# The prior log odds of a copy, against independent episodes whose links are coincidences.
_COPY_LOG_ODDS = np.log(0.3)


class EpisodeLayout(NamedTuple):
    """Arrays in the given row order. Each is None if the log doesn't determine it."""

    steps: Labels | None
    episodes: Labels | None
    is_start: Mask | None
    # Padding and auto-reset rows.
    is_filler: Mask
    # The indices of the other rows in time order, and the episodes' boundaries among them.
    order: RowOrder | None = None


def _build_layout(
    order: RowOrder,
    first_steps: Labels | None = None,
    episodes: Labels | None = None,
    is_filler: Mask | None = None,
) -> EpisodeLayout:
    """Number the rows. `is_filler` and `first_steps`, which is read at first rows only, are in `order`."""
    indices, is_first = order
    row_count = len(indices)
    segments = is_first.cumsum() - 1
    offsets = np.zeros(row_count, int) if first_steps is None else first_steps[is_first][segments]
    if is_filler is not None:
        indices, segments, offsets = indices[~is_filler], segments[~is_filler], offsets[~is_filler]
        is_first = find_changes(segments)
        segments = is_first.cumsum() - 1
    steps, episode_indices = np.full((2, row_count), -1, np.int32)
    selection = as_slice(indices, row_count)
    steps[selection] = count_from_first(is_first) + offsets
    episode_indices[selection] = segments
    if episodes is not None and np.bincount(episodes[steps == 0]).max(initial=0) <= 1:
        episode_indices = episodes
    return EpisodeLayout(
        steps=steps,
        episodes=episode_indices,
        is_start=steps == 0,
        is_filler=steps < 0,
        order=RowOrder(indices, is_first),
    )


def _remove_reset_rows(
    rows: LogRows, layout: EpisodeLayout, episodes: Labels | None, has_steps: bool = False
) -> EpisodeLayout:
    steps, episode_indices, is_start, _, order = layout
    assert steps is not None and episode_indices is not None and order is not None
    if rows.rewards[is_start].all():
        return layout
    followers = find_followers(order, len(steps))
    if not (is_reset := find_reset_rows(rows, steps, episode_indices, followers, has_steps)).any():
        return layout
    return _build_layout(order, steps[order.indices], episodes, is_reset[order.indices])


def _read_plain_steps(rows: LogRows, steps: Labels, episodes: Labels | None) -> EpisodeLayout | None:
    """Return the layout if the episodes are contiguous and oldest first, with no row after an ending."""
    is_start = steps == 0
    if not is_start[0] or not (is_start[1:] | (steps[1:] - steps[:-1] == 1) & ~rows.is_ended[:-1]).all():
        return None
    if episodes is None:
        episodes = is_start.cumsum(dtype=np.int32) - 1
    elif episodes.max() + 1 != is_start.sum() or (find_changes(episodes) != is_start).any():
        return None
    order = RowOrder(np.arange(len(steps)), is_start)
    return EpisodeLayout(
        steps=steps, episodes=episodes, is_start=is_start, is_filler=np.zeros_like(is_start), order=order
    )


def _split_labelled_rows(
    rows: LogRows, order: RowOrder, steps: Labels | None, episodes: Labels | None
) -> EpisodeLayout:
    """`order.is_first` marks where `steps` or `episodes` begins an episode, or skips rows."""
    indices, is_first = order
    ordered = rows.select_rows(indices)
    steps = None if steps is None else steps[indices]
    follows_end = np.append(False, ordered.is_ended[:-1]) & ~is_first
    if not follows_end.any():
        return _remove_reset_rows(rows, _build_layout(order, steps, episodes), episodes, steps is not None)
    split_order = RowOrder(indices, is_first | follows_end)
    is_tail = find_rows_after_end(ordered, is_first)
    has_padding = is_padding(ordered, is_tail)
    tail_count = (is_tail[1:] > is_tail[:-1]).sum()
    # Rows of other episodes can continue `steps` by coincidence, but not after most of the early terminals.
    is_isolated = tail_count == 1 and (ordered.rewards[is_tail].any() or not has_padding)
    unpadded_count = count_unpadded_terminals(ordered, is_first, is_tail)
    if episodes is None and (is_isolated or tail_count <= unpadded_count):
        return _build_layout(split_order, steps)
    if has_padding:
        return _build_layout(order, steps, episodes, is_tail)
    # The labels count a worker's rows, or else the process continued after the flag.
    layout = _build_layout(split_order, None if steps is None else steps * is_first, episodes)
    layout = _remove_reset_rows(rows, layout, episodes)
    is_continued = (
        (steps is not None or rows.next_observations is not None)
        and not layout.is_filler.any()
        and ordered.find_links()[follows_end[1:]].all()
        and not resembles_starts(ordered.observations[follows_end], ordered.observations[is_first])
    )
    return _build_layout(order, steps, episodes) if is_continued else layout


def _has_gaps(rows: LogRows, is_start: Mask, is_unflagged: Mask) -> bool:
    """Return whether the `is_unflagged` starts follow missing rows. `rows` is in time order."""
    start_indices = np.flatnonzero(is_start)
    lengths = np.diff(start_indices, append=len(is_start))
    is_candidate = is_unflagged[start_indices] & (start_indices > 0)
    # An episode that is missing rows reaches the time limit early.
    is_short = rows.truncated[start_indices + lengths - 1] & (lengths < lengths.max())
    if is_short.any() and is_candidate[is_short].all():
        return True
    candidates, references = (
        rows.observations[start_indices[mask]] for mask in (is_candidate, ~is_candidate)
    )
    is_fixed = 2 * len(references) >= _MIN_REFERENCE_STARTS and (references == references[0]).all()
    has_references = is_fixed or len(references) >= _MIN_REFERENCE_STARTS
    return has_references and not resembles_starts(candidates, references)


def _split_unlabelled_rows(rows: LogRows, order: RowOrder) -> EpisodeLayout:
    """`order.is_first` marks each worker's first row, and each break in the observations without a flag."""
    ordered = rows.select_rows(order.indices)
    follows_end = np.append(False, ordered.is_ended[:-1])
    is_split = order.is_first | follows_end
    if (is_repeat := find_repeated_terminals(ordered, is_split)).any():
        return _build_layout(RowOrder(order.indices, is_split & ~is_repeat), is_filler=is_repeat)
    layout = _remove_reset_rows(rows, _build_layout(RowOrder(order.indices, is_split)), None)
    assert layout.order is not None
    indices, is_start = layout.order
    is_break = (order.is_first & ~follows_end)[~layout.is_filler[order.indices]]
    if is_break.sum() > 1 and _has_gaps(rows.select_rows(indices), is_start, is_break):
        return layout._replace(steps=None, episodes=None, is_start=None)
    return layout


def _recover_from_steps(rows: LogRows, steps: Labels, episodes: Labels | None) -> EpisodeLayout:
    if (layout := _read_plain_steps(rows, steps, episodes)) is not None:
        return _remove_reset_rows(rows, layout, episodes, has_steps=True)
    # A counter that doesn't restart in each episode only orders the rows.
    has_episodes = rows.is_ended[steps < steps.max()].any() or (episodes is not None and episodes.any())
    if has_episodes and np.ptp(steps) + 1 == len(steps) == len(np.unique(steps)):
        indices = np.argsort(steps)
        inverse = steps - steps.min()
        layout = recover_episodes(
            rows.select_rows(indices), None, None if episodes is None else episodes[indices]
        )
        if layout.order is not None:
            columns = [None if column is None else column[inverse] for column in layout[:4]]
            time_order = layout.order._replace(indices=indices[layout.order.indices])
            return EpisodeLayout._make([*columns, time_order])
    steps = steps - (steps.min() == 1)
    if (order := order_by_steps(rows, steps, episodes)) is not None:
        # Independent queries of a simulator have steps too, and form no episodes.
        sample = rows.select_rows(order.indices[:_LINK_SAMPLE_SIZE])
        is_first = order.is_first[:_LINK_SAMPLE_SIZE]
        is_linked = sample.find_links()[~(find_rows_after_end(sample, is_first) | is_first)[1:]]
        if is_linked.sum() >= 0.9 * len(is_linked):
            return _split_labelled_rows(rows, order, steps, episodes)
    return EpisodeLayout(
        steps=steps, episodes=episodes, is_start=steps == 0, is_filler=np.zeros(len(steps), bool)
    )


def recover_episodes(rows: LogRows, steps: Labels | None, episodes: Labels | None) -> EpisodeLayout:
    """Infer what the columns determine. `steps` counts from 0 or 1, and `episodes` has labels 0 to k."""
    if steps is not None:
        return _recover_from_steps(rows, steps, episodes)
    is_start = None
    if episodes is None:
        if (order := order_unlabelled_rows(rows)) is not None:
            return _split_unlabelled_rows(rows, order)
    else:
        order = order_by_episodes(rows, episodes)
        if order is None and rows.next_observations is not None:
            order, is_start = order_by_links(rows, episodes)
            if is_start is None and (unlinked := order_unlinked_rows(rows, episodes)) is not None:
                return _build_layout(unlinked, None, episodes)
        if order is not None:
            return _split_labelled_rows(rows, order, None, episodes)
    is_filler = np.zeros(len(rows.rewards), bool)
    return EpisodeLayout(steps=None, episodes=episodes, is_start=is_start, is_filler=is_filler)


def _find_start_links(rows: LogRows, layout: EpisodeLayout) -> tuple[Mask, Mask, Mask]:
    """Return masks of the episodes' last rows, those that another follows, and those linked to its start."""
    assert rows.next_observations is not None
    is_linked = np.zeros_like(rows.terminated)
    if layout.order is not None and layout.is_start is not None:
        followers = find_followers(layout.order, len(is_linked))
        is_last = np.zeros_like(is_linked)
        is_last[layout.order.indices[np.append(layout.order.is_first[1:], True)]] = True
        is_followed = is_last & (followers >= 0) & layout.is_start[followers]
        starts = rows.observations[followers[is_followed]]
        is_linked[is_followed] = compare_rows(rows.next_observations[is_followed], starts)
        # `np.roll` links the last row to the first.
        first_index, last_index = layout.order.indices[[0, -1]]
        if (rows.next_observations[last_index] == rows.observations[first_index]).all():
            is_linked[last_index] = is_continuous(rows.observations)
        return is_last, is_followed, is_linked
    starts = rows.observations if layout.is_start is None else rows.observations[layout.is_start]
    if len(starts) and (is_continuous(rows.observations) or (starts == starts[0]).all()):
        is_linked[rows.is_ended] = find_members(rows.next_observations[rows.is_ended], starts)
    # The row that was last when the copy was made holds a fill value.
    is_unlinked = rows.is_ended & ~rows.terminated & ~is_linked
    return rows.is_ended, rows.is_ended & ~(is_unlinked & (is_unlinked.sum() == 1)), is_linked


def _is_fill_value(rows: LogRows, mask: Mask) -> Mask:
    """Return whether each selected row's next observation is its own observation, or is all 0 or all -1."""
    assert rows.next_observations is not None
    successors = rows.next_observations[mask]
    return np.any([(successors == fill).all(1) for fill in (rows.observations[mask], 0, -1)], 0)


def find_shifted_rows(rows: LogRows, layout: EpisodeLayout, is_missing: Mask) -> tuple[Mask, float]:
    """Return the rows whose next observation is wrong in a shifted copy, and the log odds of a copy."""
    assert rows.next_observations is not None
    is_last, is_followed, is_linked = (mask & ~is_missing for mask in _find_start_links(rows, layout))
    is_timeout = is_followed & ~rows.terminated
    no_rows = np.zeros_like(is_last)
    if 2 * is_linked[is_timeout].sum() < is_timeout.sum() or not is_linked.any():
        return no_rows, -np.inf
    is_unique = is_continuous(rows.observations)
    is_terminal = is_followed & rows.terminated
    # Terminal rows may be filled separately, and each of several concatenated copies ends in a fill value.
    # Only where observations recur can the other links be coincidences.
    has_terminals = is_terminal.any() and is_linked[is_terminal].all()
    is_constant = (rows.next_observations[is_terminal] == rows.next_observations[is_terminal.argmax()]).all()
    is_filled = has_terminals or is_constant or _is_fill_value(rows, is_terminal).all()
    if not (is_unique or (is_filled and is_linked[is_timeout].all())):
        return no_rows, -np.inf
    is_linked &= has_terminals | ~rows.terminated
    # A row that no other follows holds a fill value in a copy, but is valid after a same-step auto-reset.
    is_start = no_rows if layout.is_start is None else layout.is_start
    is_shifted = is_last & ~rows.terminated
    is_ambiguous = is_last & ~is_linked & ~rows.is_ended
    is_shifted[is_ambiguous] = _is_fill_value(rows, is_ambiguous) | find_members(
        rows.next_observations[is_ambiguous], rows.observations[is_start]
    )
    if not is_shifted.any() or not is_linked.any():
        return no_rows, -np.inf
    is_transition = ~is_last & ~is_missing & ~layout.is_filler
    shifted_score, continuing_score, interior_score, plain_score = score_hypotheses(
        rows,
        RowHypothesis(no_rows, is_transition, is_linked),
        RowHypothesis(no_rows, is_transition | is_linked, no_rows),
        RowHypothesis(is_start, is_transition, no_rows),
        RowHypothesis(is_start, is_transition | is_linked, no_rows),
    )
    # A process without resets neither leaves a terminal nor returns exactly to its first observation.
    has_resets = has_terminals or (is_linked & ~is_followed & rows.truncated).any()
    log_odds = np.inf if has_resets else shifted_score - continuing_score - CONTINUING_LOG_ODDS
    if is_unique:
        return is_shifted, log_odds
    log_odds = min(log_odds, interior_score - plain_score + _COPY_LOG_ODDS)
    # If the dynamics are deterministic, repetitions of a transition that no other row has add no evidence.
    is_unvisited = not find_members(rows.observations[is_timeout], rows.observations[is_transition]).any()
    if is_unvisited and is_timeout.sum() >= 3 and interior_score > plain_score + 0.5:
        log_odds = max(log_odds, AMBIGUOUS_LOG_ODDS)
    return is_shifted, log_odds
