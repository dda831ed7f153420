"""Text and calendar work, which Arrow does before the steps run."""

from typing import Any

from xxhash import xxh64_intdigest

ARROW_TESTS = {"startswith": "starts_with", "endswith": "ends_with", "contains": "match_substring"}
ARROW_CALENDAR = {"hour": "hour", "weekday": "day_of_week"}


def text_code(text: str) -> int:
    """XXH64 of the UTF-8 bytes, as a signed integer."""
    code = xxh64_intdigest(text.encode(errors="surrogatepass"))
    return code - (code >> 63 << 64)


def apply_test(values: Any, test: str, argument: str) -> Any:
    """A test of an Arrow array of text, or a calendar part of an array of times in microseconds."""
    import pyarrow as pa  # Checking and explaining features does not need it.
    import pyarrow.compute as pc

    if test in ARROW_TESTS:
        return getattr(pc, ARROW_TESTS[test])(values, argument)
    return getattr(pc, ARROW_CALENDAR[test])(pc.cast(values, pa.timestamp("us", argument)))


def constant_test(value: str | int, test: str, argument: str) -> float:
    return float(apply_test([value], test, argument)[0].as_py())
