"""Numbers as text, in printed results and in the labels of plots."""

import math

DEFAULT_DIGITS = 4
MAX_DIGITS = 12  # Differences in later digits may be roundoff.


def format_number(value: float, digits: int = DEFAULT_DIGITS) -> str:
    """Format with at least `digits` significant digits, and large amounts in full."""
    if 1 <= abs(value) < 10.0**MAX_DIGITS:
        digits = max(digits, math.floor(math.log10(abs(value) + 0.5)) + 1)
    return f"{value:.{digits}g}"
