"""A density of two columns, as a table that needs none of the models behind it."""

from typing import NamedTuple

from pmfield.data.support import Support
from pmfield.kernels.compile import Array


class PlaneTable(NamedTuple):
    """The log density at the product of each column's increasing knots.

    The knots reach every finite bound, and far into every tail.
    """

    knots: list[Array]
    logs: Array  # (x knots, y knots)
    supports: list[Support]
