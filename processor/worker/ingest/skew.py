"""Finds, in a backlog, the events whose times were ahead or behind when they reached Kafka.

The broker's clock tells that only of live events. In a backlog, the records' own timestamps have to.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from confluent_kafka import Message

from f3.artifacts.durations import SECOND_US
from f3.planner.batches import Flags, Ints
from f3.planner.opcodes import NEVER

TOLERANCE_US = SECOND_US
OUTLIER_SPREADS = 3
LEAST_SPIKE_US, LONGEST_SPIKE = 300 * SECOND_US, 64
ON_TIME_US = 60 * SECOND_US


def merge_times_of(times: Ints, partitions: np.ndarray, messages: Sequence[Message], kept: Ints) -> Ints | None:
    """The times by which to merge events, or None for their own. `kept` has the message of each."""
    if len(times) < 3:
        return None
    is_followed = partitions[1:] == partitions[:-1]
    falls_back = ((times[:-1] - times[1:] > TOLERANCE_US) & is_followed).any()
    # Reading every timestamp would cost as much as a third of the decoding.
    if not falls_back and times[-1] <= messages[kept[-1]].timestamp()[1] * 1000 + TOLERANCE_US:
        return None
    stamps = np.array([messages[at].timestamp()[1] for at in kept.tolist()]).clip(0, 2**47) * 1000
    # The timestamps come from producers' clocks too, so only an event that stands out from the rest is ahead.
    low, middle, high = np.quantile(times - stamps, [0.25, 0.5, 0.75]).clip(0).astype(np.int64)
    is_ahead = times - stamps > high + OUTLIER_SPREADS * (high - low) + TOLERANCE_US
    is_ahead |= _spikes(times, is_followed)
    merge_times = np.where(is_ahead, np.minimum(stamps + middle, times), times)
    for row in np.flatnonzero(is_ahead[:-1] & is_followed)[::-1]:
        merge_times[row] = min(merge_times[row], merge_times[row + 1])
    # An earlier event behind one that came on time is late. The merge would otherwise take the first for a wild one.
    on_time = np.where(~is_ahead & (abs(times - stamps) <= ON_TIME_US), times, -NEVER)
    for start, end in pairwise([0, *(np.flatnonzero(~is_followed) + 1), len(times)]):
        merge_times[start:end] = np.maximum(merge_times[start:end], np.maximum.accumulate(on_time[start:end]))
    return None if np.array_equal(merge_times, times) else merge_times


def _spikes(times: Ints, is_followed: Flags) -> Flags:
    """Short runs far ahead of the events before and after them. A fast producer's timestamps are ahead as well."""
    spikes = np.zeros(len(times), bool)
    for last in np.flatnonzero((times[:-1] - times[1:] > LEAST_SPIKE_US) & is_followed).tolist():
        first, limit_us = last, times[last + 1] + LEAST_SPIKE_US
        while first and last - first < LONGEST_SPIKE and is_followed[first - 1] and times[first - 1] > limit_us:
            first -= 1
        # Before a late upload, or events that are sent again, time rose by degrees instead.
        has_start = first > 0 and is_followed[first - 1] and times[first - 1] <= limit_us
        has_start = has_start and times[first] - times[first - 1] > LEAST_SPIKE_US
        after = times[last + 1 : last + 2 * (last - first) + 4]
        spikes[first : last + 1] |= has_start and after.max() < times[first : last + 1].min()
    return spikes
