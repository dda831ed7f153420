"""How large an event may be, and which times are suspect, wherever it is read from."""

import pyarrow as pa

from f3.artifacts.durations import DAY_US, SECOND_US

MAX_MESSAGE_BYTES = 4 << 20  # A larger message is a dead letter.
MAX_LIST_ITEMS = 10_000  # So is one with a longer declared list: cutting it would drop candidates unseen.
MAX_TEXT_BYTES = 16_384  # A longer id, key or other text is a value of the wrong type.
# Of the clock. A wrong clock or time zone must not cost a vector; a time further out is in the wrong unit.
MAX_AHEAD_US = 366 * DAY_US
SECONDS_ADVICE = 'falls in early 1970, as seconds do when read as milliseconds; declare time_unit="s"'


def seem_to_be_seconds(times: pa.ChunkedArray, time_unit: str) -> bool:
    """Whether the first times fall in the weeks of 1970 where the epoch seconds of 1997 to 2098 do, if read as ms.

    Made-up times can too, but those tend to start on a whole minute.
    """
    first: list[int] = times[:100].drop_null().cast("int64").to_pylist() if time_unit == "ms" else []
    return bool(first) and 10 * DAY_US < min(first) <= max(first) < 47 * DAY_US and min(first) % (60 * SECOND_US) != 0
