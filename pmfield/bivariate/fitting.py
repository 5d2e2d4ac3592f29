"""`fit_joint`: check the arguments, and fit two columns."""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from pmfield.bivariate.inference import infer_contents
from pmfield.bivariate.result import JointFit
from pmfield.bivariate.table import require_area
from pmfield.data.points import get_named_columns
from pmfield.data.table import read_table
from pmfield.data.ties.analysis import TIE_OPTIONS

type Bounds = tuple[Any, Any] | None  # Each end is a number, a date or None.
type Points = ArrayLike | Mapping[str, ArrayLike] | Sequence[ArrayLike]


def fit_joint(
    points: Points | None = None,
    bounds: Sequence[Bounds] | Mapping[str, Bounds] | None = None,
    *,
    data: Points | None = None,
    periodic: bool | tuple[bool, bool] = False,
    columns: Sequence[str] | None = None,
    counts: ArrayLike | str | None = None,
    weights: ArrayLike | str | None = None,
    missing: str = "raise",
    ties: str = "auto",
    dependent: bool = False,
) -> JointFit:
    """Estimate a density in the plane, by averaging fields on bases by their evidence.

    Parameters
    ----------
    points
        An (n, 2) array, a DataFrame, a tuple (x, y), or a posterior as a DataTree or
        Dataset. A posterior's autocorrelation is allowed for. Rows with a masked entry
        are left out. Rounding, heaps and point masses are recognised. A column may hold
        dates or durations.
    bounds
        ((lower, upper), (lower, upper)), or a mapping from a column's name to its pair.
        None stands for an unbounded side or axis.
    data
        A table. `points` may then be the names of two of its columns, and `counts` and
        `weights` may be names too. Without `points`, the table itself is fitted.
    periodic
        Join the bounds into a circle, on both axes or for each of them.
    columns
        The two columns to take, if there are more. An element of a vector in a
        posterior has a name such as "beta[0]".
    counts, weights
        How many times each row was seen; or its relative weight, on any scale.
    missing
        "omit" leaves out the rows with a missing entry, and notes how many they were.
    ties
        What repeated values mean in both columns, as in `fit`. Rows are duplicates only
        if they are equal in both.
    dependent
        Whether the rows are a series whose neighbours are alike, such as a track.

    Returns
    -------
    JointFit

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=300)
    >>> frame = pd.DataFrame({"x": x, "y": x**2 + rng.normal(0, 0.5, 300)})
    >>> joint = pmf.fit_joint(frame)
    >>> round(joint.conditional("y", given=1.0).median())
    1
    """
    if not (isinstance(ties, str) and ties in TIE_OPTIONS):
        raise ValueError(f"ties must be one of {TIE_OPTIONS}, not {ties!r}.")
    table_columns = None if data is None else get_named_columns(data)
    responses = get_named_columns(
        table_columns if points is None else points, columns, table_columns
    )
    if len(responses) != 2:
        raise ValueError(
            f"A joint density needs two columns, not {len(responses)}. "
            "Choose two with columns=[a, b], or see every pair with pmf.corner."
        )
    table = read_table(
        responses,
        bounds,
        data=table_columns,
        periodic=periodic,
        counts=counts,
        weights=weights,
        missing=missing,
        dependent=dependent,
    )
    require_area(table)
    return JointFit(infer_contents(table, ties))
