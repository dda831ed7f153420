import numpy as np
import pytest
from confluent_kafka import Message

from f3.processor.worker.ingest.skew import merge_times_of

MINUTE, START = 60_000_000, 1_767_225_600_000_000


def merged_minutes(times, stamps):
    messages = [Message(timestamp=(1, (START + stamp * MINUTE) // 1000)) for stamp in stamps]
    found = merge_times_of(START + np.array(times) * MINUTE, np.zeros(len(times)), messages, np.arange(len(times)))
    return times if found is None else ((found - START) // MINUTE).tolist()


STEADY = list(range(10))
RESENT = [*range(20), *range(10, 20)]
FAST = [0, 1, 2, 1443, 1444, 5, 6, 7, 8, 9]


@pytest.mark.parametrize(
    ("times", "stamps", "expected"),
    [
        pytest.param(FAST, STEADY, [0, 1, 2, 3, 4, 5, 6, 7, 8, 9], id="a fast phone"),
        pytest.param(FAST, FAST, [0, 1, 2, 5, 5, 5, 6, 7, 8, 9], id="a fast producer"),
        pytest.param(FAST, [9999] * 10, [0, 1, 2, 5, 5, 5, 6, 7, 8, 9], id="a replay of either"),
        pytest.param([*range(9), 70], STEADY, STEADY, id="a fast phone last"),
        pytest.param([0, 1, 2, -900, -899, 5], STEADY[:6], [0, 1, 2, 2, 2, 5], id="a late upload"),
        pytest.param(RESENT, [9999] * 30, RESENT, id="events that are sent again"),
        pytest.param(STEADY, [stamp - 100 for stamp in STEADY], STEADY, id="slow timestamps"),
        pytest.param(STEADY, [0] * 10, STEADY, id="a backlog from the future"),
    ],
)
def test_an_event_with_a_wrong_time_is_merged_where_it_arrived(times, stamps, expected):
    assert merged_minutes(times, stamps) == expected
