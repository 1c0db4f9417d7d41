"""Values as people read and type them."""

import json
import re
import time
from collections.abc import Mapping, Sequence

from manifests.errors import BadInputError

_UNITS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}
_DURATION = r"(\d+(?:\.\d+)?)\s*([dhms])\s*"
# Control codes, direction overrides, line separators and lone surrogates.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """Spell out whatever could steer a terminal or forge a line, apart from the characters in `keep`."""
    return _UNSAFE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def with_short_commits(text: str) -> str:
    """Each pinned Hub address with only the start of its commit."""
    return re.sub(r"(?<=@[0-9a-f]{8})[0-9a-f]{32}\b", "", text)


def quoted(value: object) -> str:
    """A setting as JSON writes it, cut short if it is long."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 100 else f"{text[:30]}… ({len(text):,} characters; see the spec)"


def reasons(left_out: Mapping[str, int]) -> str:
    """Counts of rows left out, to end a message with."""
    counts = ", ".join(f"{rows:,} {reason}" for reason, rows in sorted(left_out.items()))
    return f" (left out: {counts})" if counts else ""


def number(value: object) -> str:
    """A metric for a table. One that is undefined is a dash."""
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e5 <= abs(value) < 1e12 else f"{value:.5g}"
    return f"{value:,}" if type(value) is int else "-" if value is None else str(value)


def interval(ends: Sequence[float] | None) -> str:
    return " to ".join(map(number, ends or ())) or "-"


def size(amount: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if amount < 1024:
            return f"{amount:.{0 if unit == 'B' else 1}f} {unit}"
        amount /= 1024
    return f"{amount:,.1f} TiB"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.3g} min" if seconds < 3_600 else f"{round(seconds / 3_600, 1):g} h"


def timestamp(seconds_ahead: float = 0) -> str:
    """RFC 3339 in UTC, in a form that sorts as text."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + seconds_ahead))


def day(moment: str | None) -> str:
    """The date of a timestamp. One that was never recorded is a dash."""
    return moment[:10] if moment else "-"


def parse_duration(text: str) -> float:
    """Seconds in a duration such as `90s`, `10m`, `1h30m` or `7d`."""
    written = text.strip().lower()
    seconds = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_DURATION, written))
    if not re.fullmatch(f"(?:{_DURATION})+", written) or not 0 < seconds < 1e10:
        raise BadInputError(f'"{text}" is not a duration', hint='Write it like "90s", "10m", "1h30m" or "7d".')
    return seconds


def shorten(text: str, most: int) -> str:
    """Cut out the middle, since names that are alike differ at either end."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"
