"""Frees old rows, and copies rows out and in."""

from typing import Any

import numpy as np

from f3.planner.opcodes import NEVER, NULL, ROW_ORDER, ROW_TIME
from f3.planner.simd.intrinsics import prefetch
from f3.planner.simd.jit import inline, kernel, wide
from f3.planner.state.btree import (
    FITTING,
    FREE_NODE,
    FREE_SUMMARY,
    KEYS,
    LEAF_ROWS,
    LIVE_NODES,
    LIVE_ROWS,
    NONE,
    TREES,
    Forest,
    free_rows,
    has_room,
    move_leaf,
    place,
    rebound,
    rows_until,
    seek,
)
from f3.planner.state.keys import LOOKAHEAD, find, home_slot


@kernel
def drop_rows(forest: Forest, slots: Any, before: int, keeps_latest: bool) -> None:
    """Frees these keys' rows before a time. A table keeps the latest of them, which is still its row."""
    nodes, rows = forest.nodes, forest.rows
    for index in range(len(slots)):
        prefetch(nodes, wide(forest.keys[slots[min(index + LOOKAHEAD, len(slots) - 1)]].root))
        soon = nodes[forest.keys[slots[min(index + LOOKAHEAD // 2, len(slots) - 1)]].root]
        for row in range(soon.child, soon.child + min(soon.size, soon.capacity) if soon.first < before else 0):
            prefetch(rows, row * rows.shape[1])
        key = forest.keys[slots[index]]
        if nodes[key.root].first >= before:
            continue
        until = before - 1
        if keeps_latest:
            leaf = nodes[seek(nodes, key, until)]
            until = rows[leaf.child + rows_until(rows, leaf, until) - 1, ROW_TIME] - 1
        at = seek(nodes, key, -NEVER)
        while at != NONE and nodes[at].last <= until:
            following = wide(nodes[at].next)
            _drop_first_leaf(forest, at)
            at = following
        if at == NONE:
            key.root = key.tail = NONE
            forest.ledger[TREES] -= 1
        else:
            _trim(forest, key, at, until)


@inline
def _drop_first_leaf(forest: Forest, at: int) -> None:
    nodes = forest.nodes
    forest.ledger[LIVE_ROWS] -= nodes[at].size
    free_rows(forest.rows, forest.ledger, nodes[at])
    while True:
        parent = wide(nodes[at].parent)
        if nodes[at].next != NONE:
            nodes[nodes[at].next].prev = NONE
        _free_node(forest, at)
        if parent == NONE:
            return
        nodes[parent].size -= 1
        if nodes[parent].size:
            return
        at = parent


@inline
def _trim(forest: Forest, key: Any, at: int, until: int) -> None:
    """Takes the old rows off the key's first leaf, and mends the tree above it."""
    nodes, leaf = forest.nodes, forest.nodes[at]
    old = rows_until(forest.rows, leaf, until)
    if old:
        capacity = min(FITTING[min(leaf.size - old + 1, LEAF_ROWS)], leaf.capacity)
        move_leaf(forest.rows, forest.ledger, leaf, old, capacity if has_room(forest) else wide(leaf.capacity))
    while at != NONE:
        rebound(nodes, forest.rows, at)
        at = wide(nodes[at].parent)
    while nodes[key.root].capacity == 0 and nodes[key.root].size == 1:
        lone, key.root = wide(key.root), nodes[key.root].child
        nodes[key.root].parent = NONE
        _free_node(forest, lone)
    _free_summary(forest, nodes[key.root])


@inline
def _free_node(forest: Forest, at: int) -> None:
    _free_summary(forest, forest.nodes[at])
    forest.nodes[at].next, forest.ledger[FREE_NODE] = forest.ledger[FREE_NODE], at
    forest.ledger[LIVE_NODES] -= 1


@inline
def _free_summary(forest: Forest, node: Any) -> None:
    if node.summary != NONE:
        forest.summaries[node.summary, 0], forest.ledger[FREE_SUMMARY] = forest.ledger[FREE_SUMMARY], node.summary
    node.summary, node.fresh = NONE, False


@kernel
def measure(forest: Forest, codes: Any, since_order: int, sizes: Any, recent: Any) -> None:
    """Counts each key's rows, and those of them at or after an order."""
    for index in range(len(codes)):
        key = forest.keys[find(forest.keys, codes[index])]
        at = key.tail
        while at != NONE:
            leaf = forest.nodes[at]
            sizes[index] += leaf.size
            for row in range(leaf.child, leaf.child + leaf.size if since_order < NEVER else 0):
                recent[index] += forest.rows[row, ROW_ORDER] >= since_order
            at = leaf.prev


@kernel
def copy_out(forest: Forest, codes: Any, before_order: int, columns: Any, out_codes: Any, out: Any) -> int:
    """Writes these keys' rows below an order, key by key and in time order, as columns. Returns how many."""
    count = 0
    for code in codes:
        key = forest.keys[find(forest.keys, code)]
        at = NONE if key.root == NONE else seek(forest.nodes, key, -NEVER)
        while at != NONE:
            leaf = forest.nodes[at]
            for row in range(leaf.child, leaf.child + leaf.size):
                if forest.rows[row, ROW_ORDER] < before_order:
                    out_codes[count] = code
                    for index in range(len(columns)):
                        out[index, count] = forest.rows[row, columns[index]]
                    count += 1
            at = wide(leaf.next)
    return count


@kernel
def copy_in(forest: Forest, codes: Any, matrix: Any, columns: Any, start: int) -> int:
    """The reverse of `copy_out`, from row `start` on. Returns the row to resume from if a pool runs out."""
    while start < len(codes):
        end = start + 1
        while end < len(codes) and codes[end] == codes[start]:
            end += 1
        prefetch(forest.keys, home_slot(forest.keys, codes[min(end + 8 * LOOKAHEAD, len(codes) - 1)]))
        key = forest.keys[find(forest.keys, codes[start])]
        forest.ledger[KEYS] += key.code != codes[start]
        key.code = codes[start]
        for source in range(start, start if key.code == NULL else end):
            if not has_room(forest):
                return source
            row = forest.rows[np.uint64(place(forest, key, matrix[ROW_TIME, np.uint64(source)], end - source))]
            for index in range(len(columns)):
                row[np.uint64(columns[index])] = matrix[index, np.uint64(source)]
        start = end
    return start
