"""Infer the time order of a log's rows from `steps`, `episodes` or the observations."""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Int

from pkjax._src.logs.row_statistics import (
    Labels,
    LogRows,
    Mask,
    count_unpadded_terminals,
    find_members,
    find_rows_after_end,
    is_coincidence,
    is_continuous,
    is_padding,
    label_rows,
    resembles_starts,
)

_MAX_WORKER_COUNT = 4096
# Fewer links than this between tabular rows can match by coincidence.
_MIN_LINKS = 16
# Fewer labels than this can descend by coincidence.
_MIN_LABELS = 5


class RowOrder(NamedTuple):
    """Row indices in time order, and which of those don't follow their predecessor in time."""

    indices: Labels
    is_first: Mask


def find_changes(labels: Labels) -> Mask:
    """Return whether each label differs from the previous one. The first does."""
    return np.append(True, labels[1:] != labels[:-1])


def count_from_first(is_first: Mask) -> Labels:
    """Return each row's offset from the latest row with `is_first` set."""
    indices = np.arange(len(is_first))
    return indices - np.maximum.accumulate(np.where(is_first, indices, 0))


def find_followers(order: RowOrder, row_count: int) -> Labels:
    """Return the index of the row that each row's worker recorded next, or -1."""
    strides = np.diff(order.indices)[~order.is_first[1:]]
    if len(strides) and (strides == strides[0]).all():
        followers = np.arange(row_count) + strides[0]
        return np.where((followers >= 0) & (followers < row_count), followers, -1)
    followers = np.full(row_count, -1)
    followers[order.indices[:-1]] = order.indices[1:]
    return followers


def _list_orders(episodes: Labels) -> list[RowOrder]:
    """Return a stable order with contiguous episodes, which may be the given one, and its reverse."""
    is_grouped = find_changes(episodes).sum() == episodes.max() + 1
    grouped_indices = np.arange(len(episodes)) if is_grouped else np.argsort(episodes, kind="stable")
    return [
        RowOrder(indices, find_changes(episodes[indices]))
        for indices in (grouped_indices, grouped_indices[::-1])
    ]


def _find_breaks(rows: LogRows, lag: int = 1) -> Mask:
    """Return whether row i neither ends an episode nor is linked to row i + `lag`."""
    return ~rows.find_links(lag) & ~rows.is_ended[:-lag]


def _order_interleaved_rows(rows: LogRows) -> RowOrder | None:
    """Return the order of a vector environment's rows, recorded one step of all workers at a time."""
    row_count = len(rows.rewards)
    worker_counts = np.arange(2, min(_MAX_WORKER_COUNT, row_count // 2) + 1)
    for worker_count in worker_counts[row_count % worker_counts == 0]:
        if (
            not _find_breaks(rows.select_rows(np.s_[: worker_count + 64]), worker_count).any()
            and np.count_nonzero(~rows.is_ended[:-worker_count]) >= _MIN_LINKS
            and not _find_breaks(rows, worker_count).any()
        ):
            indices = np.arange(row_count).reshape(-1, worker_count).T.ravel()
            return RowOrder(indices, indices < worker_count)
    return None


def order_by_steps(rows: LogRows, steps: Labels, episodes: Labels | None) -> RowOrder | None:
    """Return the order, if `(episodes, steps)` is unique or the rows are oldest first or newest first."""
    labels = np.zeros_like(steps) if episodes is None else episodes

    def split_runs(indices: Labels) -> RowOrder:
        is_gap = np.append(True, np.diff(steps[indices]) != 1)
        return RowOrder(indices, find_changes(labels[indices]) | is_gap)

    def count_conflicts(order: RowOrder) -> tuple[bool, int]:
        ordered = rows.select_rows(order.indices)
        is_conflict = (ordered.is_ended[:-1] | ~ordered.find_links()) & ~order.is_first[1:]
        return steps[order.indices[0]] != 0, int(is_conflict.sum())

    if episodes is not None:
        indices = np.lexsort((steps, episodes))
        if (find_changes(episodes[indices]) | find_changes(steps[indices])).all():
            return split_runs(indices)
    # The workers of a vector environment all begin at step 0.
    may_interleave = episodes is None and rows.next_observations is not None and not steps[:2].any()
    orders = *_list_orders(labels), _order_interleaved_rows(rows) if may_interleave else None
    # Without unique labels, only step 0 shows where an episode begins.
    candidates = [
        order
        for order in (split_runs(ordering.indices) for ordering in orders if ordering is not None)
        if (find_changes(labels[order.indices]) | (steps[order.indices] == 0))[order.is_first].all()
    ]
    return min(candidates, key=count_conflicts, default=None)


def order_by_episodes(rows: LogRows, episodes: Labels) -> RowOrder | None:
    """Return the order, if each label's rows are consecutive in time, oldest first or newest first."""
    is_descending = episodes[0] + 1 >= _MIN_LABELS and (np.diff(episodes) <= 0).all()
    if is_descending and rows.next_observations is None and not rows.is_ended.any():
        return None
    padded_orders, worker_orders = [], []
    for order in _list_orders(episodes):
        ordered = rows.select_rows(order.indices)
        is_tail = find_rows_after_end(ordered, order.is_first)
        is_linked = np.append(True, ordered.find_links()) | order.is_first
        if is_linked.all() and not is_tail.any():
            return order
        if (is_linked | is_tail).all() and is_padding(ordered, is_tail):
            # The rows of shuffled episodes can resemble padding, and with one state they always do.
            is_grouped = (abs(np.diff(order.indices)) == 1).all()
            is_regular = is_grouped or not count_unpadded_terminals(ordered, order.is_first, is_tail)
            if is_regular and (ordered.terminated[is_tail].all() or np.ptp(rows.observations, axis=0).any()):
                padded_orders.append(order)
        # A label with several endings identifies a worker, which runs one episode after another.
        if (is_linked[1:] | ordered.is_ended[:-1]).all() and np.bincount(episodes, rows.is_ended).max() > 1:
            worker_orders.append(order)
    return next(iter(padded_orders + worker_orders), None)


def _label_vertices(rows: LogRows, episodes: Labels) -> Int[np.ndarray, "2 n"]:
    """Return labels of the observations and next observations, distinct between episodes."""
    assert rows.next_observations is not None
    labels = np.stack(label_rows(rows.observations, rows.next_observations))
    return np.unique(labels * (episodes.max() + 1) + episodes, return_inverse=True)[1].reshape(2, -1)


def order_unlinked_rows(rows: LogRows, episodes: Labels) -> RowOrder | None:
    """Return the given order or its reverse, if next observations link no rows, as when they are noisy."""
    if np.isin(*_label_vertices(rows, episodes)).mean() > 0.05:
        return None
    for order in (orders := _list_orders(episodes)):
        if not find_rows_after_end(rows.select_rows(order.indices), order.is_first).any():
            return order
    is_grouped = (np.diff(orders[0].indices) == 1).all()
    return orders[0] if is_grouped and np.bincount(episodes, rows.is_ended).max() > 1 else None


def order_by_links(rows: LogRows, episodes: Labels) -> tuple[RowOrder | None, Mask | None]:
    """Return the order and the start mask of shuffled episodes, each if it is determined.

    An episode is a path through its observations. It starts at the one whose out-degree exceeds its
    in-degree, and its order is unique if no observation recurs.
    """
    sources, targets = _label_vertices(rows, episodes)
    vertex_count = 2 * len(episodes)
    out_degrees = np.bincount(sources, minlength=vertex_count)
    surplus = (out_degrees - np.bincount(targets[~rows.is_ended], minlength=vertex_count))[sources]
    # One row for each vertex with a surplus. A row that ends the episode is selected only if no other is.
    candidates = np.flatnonzero(surplus > 0)
    candidates = candidates[np.argsort(rows.is_ended[candidates], kind="stable")]
    starts = candidates[np.unique(sources[candidates], return_index=True)[1]]
    if surplus.max() > 1 or (np.bincount(episodes[starts], minlength=episodes.max() + 1) != 1).any():
        return None, None
    is_start = np.isin(np.arange(len(episodes)), starts)
    if out_degrees.max() > 1:
        return None, is_start
    edges = sources[~rows.is_ended], targets[~rows.is_ended]
    graph = scipy.sparse.csr_matrix((np.ones(len(edges[0])), edges), (vertex_count, vertex_count))
    depths = scipy.sparse.csgraph.dijkstra(graph, indices=sources[starts], min_only=True)[sources]
    indices = np.lexsort((depths, episodes))
    return RowOrder(indices, is_start[indices]) if np.isfinite(depths).all() else None, is_start


def _find_timeouts(rows: LogRows, is_break: Mask) -> Mask | None:
    """Return the unflagged timeouts, given `_find_breaks(rows)`, or None if the breaks show disorder."""
    assert rows.next_observations is not None
    pair_count = np.count_nonzero(~rows.is_ended[:-1])
    if 2 * is_break.sum() > pair_count:
        return None
    if is_continuous(rows.observations):
        is_disordered = find_members(rows.next_observations[:-1][is_break], rows.observations).any()
        return None if is_disordered else is_break
    # A timeout that ends at the next episode's start leaves no break, but the others show the time limit.
    lengths = count_from_first(np.append(True, rows.is_ended[:-1] | is_break))[:-1] + 1
    length_counts = np.bincount(lengths[is_break])
    time_limit = np.gcd.reduce(np.flatnonzero(4 * length_counts > length_counts.max()))
    if not rows.truncated.any() and length_counts[::time_limit].sum() * np.log10(time_limit) >= 3:
        is_timeout = (lengths % time_limit == 0) & ~rows.is_ended[:-1] | is_break
        if resembles_starts(rows.observations[1:][is_timeout], rows.observations[1:][is_break]):
            return is_timeout
    # Where states recur, many rows of a shuffled log are linked to the following row by coincidence.
    pairs = rows.next_observations[:-1][~rows.is_ended[:-1]], rows.observations[1:][~rows.is_ended[:-1]]
    # A log of a few rows can't reach significance.
    significance_level = 1 if pair_count < _MIN_LINKS and not rows.truncated.any() else 1e-3
    return None if is_coincidence(*pairs, margin=0.4, significance_level=significance_level) else is_break


def order_unlabelled_rows(rows: LogRows) -> RowOrder | None:
    """Return the order of rows that are oldest first, newest first, or interleaved by a vector environment.

    Shuffled rows have none: a row without a predecessor could be a start, or follow a row that was left out.
    """
    forward_indices = np.arange(len(rows.rewards))
    is_ended = rows.is_ended
    # An ending in the first row may be a one-step episode, unless the others are many or long.
    lengths = np.diff(np.flatnonzero(is_ended))
    has_long_episodes = len(lengths) > 1 and len(lengths) * (lengths.min() - 1) >= 10
    if rows.next_observations is None and is_ended[0] and not is_ended[-1] and has_long_episodes:
        return None
    if not (forward_breaks := _find_breaks(rows)).any():
        return RowOrder(forward_indices, forward_indices == 0)
    backward_breaks = _find_breaks(rows.select_rows(np.s_[::-1]))
    is_reversed = backward_breaks.sum() < forward_breaks.sum() - 1
    if not backward_breaks.any() and (is_reversed or is_ended[0] or is_continuous(rows.observations)):
        return RowOrder(forward_indices[::-1], forward_indices == 0)
    if (order := _order_interleaved_rows(rows)) is not None:
        return order
    indices = forward_indices[::-1] if is_reversed else forward_indices
    is_break = backward_breaks if is_reversed else forward_breaks
    is_timeout = _find_timeouts(rows.select_rows(indices), is_break)
    return None if is_timeout is None else RowOrder(indices, np.append(True, is_timeout))
