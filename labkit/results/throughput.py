"""A result's TFLOP/s and GB/s in words, the same in a terminal as in a notebook."""

import math

from labkit import units
from labkit.results.result_rows import Row

UNITS = {"tflop_per_s": "TFLOP/s", "gb_per_s": "GB/s"}  # by column
_DIGITS = 3


def rate(value: float) -> str:
    """Three significant digits, also for the thousandths of a TFLOP/s that a CPU gives."""
    if not units.known(value):
        return units.MISSING
    first_digit = math.floor(math.log10(float(f"{value:.{_DIGITS}g}")))
    return f"{value:,.{max(0, _DIGITS - 1 - first_digit)}f}"


def rates(row: Row) -> list[str]:
    """Such as "612 TFLOP/s" and "448 GB/s". Those that its suite's `work` does not give are out."""
    return [f"{rate(row[name])} {unit}" for name, unit in UNITS.items() if units.known(row[name])]
