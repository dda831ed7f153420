"""What a number or a time may mean when it is written as a spreadsheet shows it.

Each function gives the plain spelling under every convention that can read the text, and none for other text.
"""

import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

Readings = dict[str, str]  # By convention.

POINT, COMMA = "a decimal point", "a decimal comma"
DAY_FIRST, MONTH_FIRST = "the day first", "the month first"

# Typographic spaces, minus and apostrophe, and the full-width forms. Unicode's NFKC would also turn 10² into 102.
_AS_ASCII = str.maketrans("\xa0\u2009\u202f\u2212\u2019", "   -'") | {at + 0xFEE0: at for at in range(0x21, 0x7F)}
_NUMBERS = {
    convention: re.compile(
        rf"(?P<whole>\d+|[1-9]\d{{0,2}}(?P<gap>[{gap}' ])(\d{{2,3}}(?P=gap))*\d{{3}})"
        rf"([{mark}](?P<fraction>\d+([eE][-+]?\d+)?))?"
    )
    for convention, mark, gap in ((POINT, ".", ","), (COMMA, ",", "."))
}
_NEGATIVE = re.compile(r"-(.+)|(.+)-|\((.+)\)")
_TIME = re.compile(
    r"(?P<date>\w+[ ./-]+\w+[ ,./-]+\d+)"
    r"(?:,? (?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?) ?(?P<half>[AP]M)? ?(?P<zone>Z|UTC|[+-][\d:]+)?)?",
    re.IGNORECASE,
)
# A year of two digits could stand in any place, so none of these takes one.
_UNMISTAKABLE_DATES = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_DATES = {DAY_FIRST: ("%d %m %Y", *_UNMISTAKABLE_DATES), MONTH_FIRST: ("%m %d %Y", *_UNMISTAKABLE_DATES)}


def number_readings(text: str) -> Readings:
    """1,234 is 1234 or 1.234, whereas 1,5 and 1,234.5 have one reading each."""
    sign, text = "", text.translate(_AS_ASCII)
    if negative := _NEGATIVE.fullmatch(text):
        sign, text = "-", "".join(negative.groups(""))
    found = {convention: form.fullmatch(text.removeprefix("+")) for convention, form in _NUMBERS.items()}
    return {
        convention: sign + re.sub(r"\D", "", parts["whole"]) + (f".{parts['fraction']}" if parts["fraction"] else "")
        for convention, parts in found.items()
        if parts
    }


def time_readings(text: str) -> Readings:
    """01/02/2026 has two readings, whereas 31/01/2026, 01.02.2026 and 1 Feb 2026 9:30 PM have one."""
    if not (parts := _TIME.fullmatch(text.translate(_AS_ASCII))):
        return {}
    hour = int(parts["hour"] or 0)
    if parts["half"] and hour <= 12:
        hour = hour % 12 + 12 * (parts["half"].upper() == "PM")
    clock = f"T{hour:02}{parts['rest'] or ':00'}{(parts['zone'] or '').upper().removesuffix('UTC')}"
    return {convention: date + clock for convention, date in _date_readings(parts["date"]).items()}


@lru_cache(maxsize=4096)  # A file's times fall on few days.
def _date_readings(text: str) -> Readings:
    words, readings = re.sub(r"\W+", " ", text), {}
    for convention in (DAY_FIRST,) if re.fullmatch(r"\d+\.\d+\.\d+", text) else _DATES:
        for form in _DATES[convention]:
            with suppress(ValueError):
                readings[convention] = datetime.strptime(words, form).date().isoformat()
    return readings
