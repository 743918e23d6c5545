"""Numbers, dates and times as people type them: `1,500.20`, `5%`, `31/01/2024`, `9:30 PM`.

The patterns only say which notation a text is in. `float` and `strptime` read it.
"""

import datetime as dt
import math
import re
from collections.abc import Container, Iterable

GAP_WORDS = {"", "?", "-", "--", ".", "na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "none"}
GAP_WORDS |= {"missing", "unknown", "#n/a", "#div/0!", "#value!", "#num!", "#ref!"}
# Saved models name these. A number's notation has a decimal mark, and one between thousands.
MARKS = {"decimal point": (".", ","), "decimal comma": (",", ".")}
ORDERS = {"day first": "dmy", "month first": "mdy", "year first": "ymd"}
# For a column such as 1.500 and 26.386. Its order is the same whatever the dot means, until 225.
DOTTED = "a dot in every number"
# Units that scale their number. Without its sign 5 could be 5% or 500%, and 900 is less than 1.5k.
SCALES = {"%", "k", "K", "M", "B", "mn", "bn"}

Value = float | dt.datetime | dt.time

_LONGEST = 64
# The minus sign, and the full-width forms of East Asian keyboards.
_TO_ASCII = {0x2212: "-"} | {code + 0xFEE0: chr(code) for code in range(0x21, 0x7F)}
_PLAIN = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf)", re.IGNORECASE)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_CURRENCY = r"[A-Z]{0,2}[$£¥\u20a0-\u20bf]|USD|EUR|GBP|CHF"
_UNIT = re.compile(rf"^([+(-]?)({_CURRENCY})\s?|\s?({_CURRENCY}|%|(?<=[\d\s])[^\W\d]+)(\)?)$")
# In threes, or as in India: 12,34,567.
_GROUPED = {
    name: re.compile(
        rf"[+-]?[1-9](\d{{0,2}}([{group}\s'\u2019]\d{{3}})+|\d?(,\d\d)+,\d{{3}})([{mark}]\d*)?"
    )
    for name, (mark, group) in MARKS.items()
}
_CLOCK = re.compile(r"\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[AP]M)?( ?(?:Z|[+-]\d\d:?\d\d))?$", re.I)
_DAY = re.compile(
    r"((?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?:(\d+|[a-z]+)((?:st|nd|rd|th)?[-/., ]+))?(\d+|[a-z]+)((?:st|nd|rd|th)?[-/., ]+)(\d+)"
    r"([ ,T]*)",
    re.IGNORECASE,
)
# Narrow, so that 3.1415 and 1500.2 are only numbers.
_MONTH_OF_A_YEAR = re.compile(r"(19|20)\d\d\W\d\d|(\d[-/]|\w{2,}\W+)(19|20)\d\d")


def read(text: str, notations: tuple[str, ...] = (), unit: str = "") -> Value | None:
    """What a text means, if those of `notations` that can read it agree. A gap is NaN.

    With no notations, only a number as Python writes it, or an ISO date, has a meaning.
    """
    text = text.strip()
    text = text if text.isascii() else text.translate(_TO_ASCII)
    if text.lower() in GAP_WORDS:
        return math.nan
    # What Python reads by itself needs no more, unless a notation gives the dot another meaning.
    first = notations[0] if notations else ""
    if first in MARKS and unit not in SCALES and text.isdecimal():
        return float(text)
    if notations in ((), ("decimal point",)) and unit not in SCALES and _PLAIN.fullmatch(text):
        return float(text)
    if (not first or first in ORDERS) and ((moment := _iso(text)) or not first):
        return moment
    values = {
        _date(text, name) if name in ORDERS else _number(text, name, unit) for name in notations
    } - {None}
    return values.pop() if len(values) == 1 else None


def is_readable(text: str, words: Container[str] | None = None) -> bool:
    """Whether any notation reads it. If `words` is given, no other word counts as a unit."""
    unit = unit_of(text)
    unit = "" if words is not None and unit.isalpha() and unit not in words else unit
    return any(read(text, (name,), unit) is not None for name in MARKS | ORDERS)


def unit_of(text: str) -> str:
    """A percent sign, a currency or a word such as `kg`, if the text has one."""
    found = len(text) <= _LONGEST and not _PLAIN.fullmatch(text) and _UNIT.search(text)
    return (found[2] or found[3]) if found else ""


def conversion(name: str, texts: Iterable[str], example: str, notation: str) -> str:
    """How pandas would convert a column of these texts."""
    if notation in ORDERS:
        return f"pd.to_datetime(X[{name!r}], format={_date_format(example, notation)!r})"
    mark, signs = MARKS[notation][0], "[(\N{MINUS SIGN}]"
    digits = f"X[{name!r}]"
    digits += f".str.replace({signs!r}, '-', regex=True)" * bool(re.search(signs, "".join(texts)))
    digits += f".str.replace('[^0-9{mark}-]', '', regex=True)"
    digits += ".str.replace(',', '.')" * (mark == ",")
    return f"pd.to_numeric({digits})" + " / 100" * (unit_of(example) == "%")


def _number(text: str, notation: str, unit: str) -> float | None:
    if notation == DOTTED:
        value = _number(text, "decimal point", unit)
        return value if "." in text or not value else None
    if (found := unit_of(text)) not in ("", unit):
        return None
    text = _UNIT.sub(r"\1\4", text, count=1) if found else text
    if text[:1] + text[-1:] == "()" or text.endswith("-"):  # as accountants write a debt
        text = "-" + text.removeprefix("(")[:-1]
    mark, group = MARKS[notation]
    if _GROUPED[notation].fullmatch(text):
        text = re.sub(rf"[{group}\s'\u2019]", "", text)
    if group in text or not _PLAIN.fullmatch(text := text.replace(mark, ".")):
        return None
    value = float(text) / (100 if unit == "%" else 1)
    return None if value and unit in SCALES and not found else value


def _iso(text: str) -> dt.datetime | None:
    try:
        return dt.datetime.fromisoformat(text) if _ISO_DATE.match(text) else None
    except ValueError:
        return None


def _date(text: str, notation: str) -> dt.datetime | dt.time | None:
    if len(text) > _LONGEST:
        return None
    try:
        form = _date_format(text, notation)
        moment = dt.datetime.strptime(text, form)
    except ValueError:
        return None
    return moment if "%y" in form.lower() else moment.timetz()


def _date_format(text: str, notation: str) -> str:
    """For `strptime`, which refuses the text if it is no date in that notation."""
    clock = ""
    if time := _CLOCK.search(text):
        seconds, fraction, half, zone = time.groups("")
        clock = ("%I:%M" if half else "%H:%M") + ":%S" * bool(seconds) + ".%f" * bool(fraction)
        clock += "".join(" " * (s[0] == " ") + c for s, c in ((half, "%p"), (zone, "%z")) if s)
        text = text[: time.start()]
    if not (day := _DAY.fullmatch(text)):
        return clock
    weekday, first, mark, second, next_mark, last, end = day.groups("")
    parts = [part for part in (first, second, last) if part]
    order = _order(parts, ORDERS[notation])
    codes = [_code(letter, part) for letter, part in zip(order, parts, strict=False)]
    if not (codes and (first or _MONTH_OF_A_YEAR.fullmatch(text))):
        return clock
    weekday = re.sub("[A-Za-z]+", lambda word: "%a" if len(word[0]) == 3 else "%A", weekday)
    return weekday + (codes[0] + mark if first else "") + next_mark.join(codes[-2:]) + end + clock


def _order(parts: list[str], order: str) -> str:
    """A year in full, or a month's name, shows its own place."""
    full = [len(part) == 4 and part.isdigit() for part in parts]
    if len(parts) == 2:
        return "ym" if full[0] else "my"
    if full[0]:
        return "ymd"
    if parts[0].isalpha() or parts[1].isalpha():
        return "mdy" if parts[0].isalpha() else "dmy"
    return "" if full[2] and order == "ymd" else order


def _code(letter: str, part: str) -> str:
    if letter == "m" and part.isalpha():
        return "%b" if len(part) == 3 else "%B"
    return "%Y" if letter == "y" and len(part) == 4 else f"%{letter}"
