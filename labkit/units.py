"""Numbers as people read them. What is missing is a dash."""

import math
import numbers
import re

from labkit.errors import InputError

MISSING = "–"
_LEAST_FACTOR = 2  # from here on, a change is easier to read as a factor than in per cent

_TYPED_SIZE = re.compile(r"\s*(\d{1,18}(?:\.\d{1,18})?)\s*(?:([kmgt])(i?)b|b)?\s*", re.IGNORECASE)


def known(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def digits(value: float) -> str:
    """Three significant digits, or two below 1. Never in exponent form."""
    rounded = abs(float(f"{value:.3g}"))
    if 0 < rounded < 0.1:
        return f"{value:.{1 - math.floor(math.log10(float(f'{rounded:.2g}')))}f}"
    return f"{value:.{0 if rounded >= 100 else 1 if rounded >= 10 else 2}f}"


def time_unit(time_s: float) -> tuple[str, float]:
    """The unit that suits a time, and how many of it make a second."""
    for unit, per_second in (("s", 1.0), ("ms", 1e3), ("µs", 1e6)):
        if time_s * per_second >= 0.9995:
            return unit, per_second
    return "ns", 1e9


def seconds(time_s: float) -> str:
    if not known(time_s):
        return MISSING
    unit, per_second = time_unit(time_s)
    return f"{digits(time_s * per_second)} {unit}"


def roughly(time_s: float) -> str:
    """A wait that is only estimated, such as "about 20 min"."""
    for unit, unit_s in (("days", 86400), ("h", 3600), ("min", 60)):
        if time_s >= 1.5 * unit_s:
            return f"about {float(f'{time_s / unit_s:.2g}'):,.0f} {unit}"
    return f"about {max(1, time_s):.0f} s"


def kernels(count: float | None, time_s: float | None) -> str:
    """Such as "11.6 µs in 10 kernels". Empty if there were none, or they were not counted."""
    if not count or not known(count) or time_s is None:
        return ""
    noun = "kernel" if count == 1 else "kernels"
    return f"{seconds(time_s)} in {count:,.0f} {noun}"


def size(size_bytes: float) -> str:
    if not known(size_bytes):
        return MISSING
    for unit, unit_bytes in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size_bytes >= unit_bytes:
            return f"{digits(size_bytes / unit_bytes)} {unit}"
    return f"{size_bytes:.0f} B"


def parse_size(name: str, value: object) -> int:
    """Bytes, from a number or from text such as "64MiB" or "1.5 GB"."""
    if isinstance(value, str) and (match := _TYPED_SIZE.fullmatch(value)):
        power = " kmgt".index((match[2] or " ").lower())
        return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    if (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and 0 <= float(value) < math.inf
    ):
        return int(float(value))
    raise InputError(f'{name} is a number of bytes, or text such as "64MiB", not {value!r}')


def percent(share: float) -> str:
    if not known(share):
        return MISSING
    if 0 < abs(share) < 0.001:  # "0.0%" would say that there is none
        return f"{digits(100 * share)}%"
    return f"{share:,.0%}" if abs(share) >= 0.0995 else f"{share:.1%}"


def times(ratio: float) -> str:
    return f"{digits(ratio)}×" if known(ratio) else MISSING


def speedup(ratio: float, verdict: str) -> str:
    """Such as "1.42× faster". The factor reads with its word, so 0.7 is "1.43× slower"."""
    return f"{times(1 / ratio if verdict == 'slower' else ratio)} {verdict}".rstrip()


def change(share: float) -> str:
    """How a time has moved: "+5.2%", or past a doubling or a halving "222× slower"."""
    if not known(share):
        return MISSING
    ratio = 1 + share
    if ratio <= 0 or 1 / _LEAST_FACTOR <= ratio <= _LEAST_FACTOR:
        return f"{share:+z.1%}"
    return speedup(1 / ratio, "slower" if share > 0 else "faster")


def error(relative: float) -> str:
    if not known(relative):
        return MISSING
    return (
        f"{relative:.2g}"
        if relative >= 1e-3 or not relative
        else f"{relative:.0e}".replace("-0", "-")
    )
