"""`corner`: read one or several samples, and fit their columns and pairs."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pmfield.bivariate.fitting import Bounds, Points, fit_joint
from pmfield.data.containers import (
    compute_columns,
    get_table_columns,
    unwrap_single_column,
)
from pmfield.data.points import get_named_columns
from pmfield.data.table import key_by_column, read_table
from pmfield.fitting import fit
from pmfield.kernels.compile import Array
from pmfield.progress import track_progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from pmfield.bivariate.corner_plot import Layer

MAX_CORNER_COLUMNS = 12
MAX_CORNER_SAMPLES = 10  # Matplotlib's default colours.


class _Sample(NamedTuple):
    label: str | None
    columns: dict[str, Any]
    weights: Any
    counts: Any = None  # 1 for the rows of a group, and 0 for the others.


def corner(
    data: Points | Mapping[str, Points],
    columns: Sequence[str] | None = None,
    *,
    by: str | None = None,
    bounds: Mapping[str, Bounds] | None = None,
    periodic: Sequence[str] = (),
    weights: ArrayLike | str | None = None,
    missing: str = "raise",
    prob: ArrayLike = (0.68, 0.95),
    truths: Mapping[str, Any] | Sequence[Any] | None = None,
    filled: bool = True,
    label: str | None = None,
    figure: Figure | None = None,
) -> Figure:
    """Draw the regions of every pair of columns, with `fit` of each on the diagonal.

    A warning names any text or constant column, which is left out, and any pair without
    a density, which is drawn as points. Several samples share the limits of the axes.

    Parameters
    ----------
    data
        A posterior, a DataFrame or an (n, k) array, or a dict of up to 10 by label.
    columns
        The names of 2 to 12 columns. The default is all of them.
    by
        A column whose groups are separate samples or, for a posterior, "chain".
    bounds
        A mapping from a column's name to its (lower, upper).
    periodic
        The names of the columns whose bounds join into a circle.
    weights
        The relative weight of each row, or the name of that column.
    missing
        With "omit", each pair uses the rows that it has, and its panel says how many
        were left out.
    prob
        The mass of each highest-density region.
    truths
        Values to mark: one for each column, or a mapping from the name of a column or
        of a vector. None is no mark.
    filled
        Whether to fill the regions, or only to outline them.
    label
        The sample's name in the legend.
    figure
        The figure to draw in. The default is a new one. If it holds a corner plot, the
        sample is added to its panels.

    Returns
    -------
    Figure

    Examples
    --------
    >>> points = np.random.default_rng(0).normal(size=(100, 2))
    >>> figure = pmf.corner({"before": points, "after": points + 2}, truths=[2, 2])
    >>> len(figure.axes)
    3
    """
    from pmfield.bivariate.corner_plot import plot_corner

    samples = [
        group
        for key, table in _list_tables(data, label)
        for group in _read_samples(key, table, columns, by, weights)
    ]
    if not 0 < len(samples) <= MAX_CORNER_SAMPLES:
        raise ValueError(
            f"A corner plot takes 1 to {MAX_CORNER_SAMPLES} samples or groups, not "
            f"{len(samples)}."
        )
    names = list(dict.fromkeys(name for sample in samples for name in sample.columns))
    if not 2 <= len(names) <= MAX_CORNER_COLUMNS:
        raise ValueError(
            f"A corner plot takes 2 to {MAX_CORNER_COLUMNS} columns, not {len(names)}. "
            "Choose some with columns=[...]."
        )
    if not isinstance(bounds, Mapping | None):
        raise ValueError("bounds must map a column's name to its (lower, upper).")
    limits = key_by_column(bounds or {}, names, "bounds")
    periodic = [periodic] if isinstance(periodic, str) else periodic
    circles = key_by_column(dict.fromkeys(periodic), names, "periodic")
    marks = {} if truths is None else _read_truths(truths, names)
    faults: list[str] = []
    layers = [_fit_layer(s, limits, set(circles), missing, faults) for s in samples]
    message = " ".join(dict.fromkeys(faults))
    if not any(layer.marginals for layer in layers):
        raise ValueError(f"No column can be drawn. {message}")
    if faults:
        warnings.warn(message, stacklevel=2)
    return plot_corner(layers, prob, filled, marks, figure)


def _list_tables(data: Any, label: str | None) -> list[tuple[str | None, Any]]:
    """Distinguish a dict of tables from a dict of columns."""

    def is_table(value: Any) -> bool:
        is_matrix = isinstance(value, np.ndarray) and value.ndim == 2
        return (is_matrix and value.shape[1] > 1) or get_table_columns(
            value
        ) is not None

    if isinstance(data, dict) and all(map(is_table, data.values())):
        return [(str(key), table) for key, table in data.items()]
    return [(label, data)]


def _read_samples(
    label: str | None,
    table: Any,
    names: Sequence[str] | None,
    by: str | None,
    weights: Any,
) -> Iterator[_Sample]:
    """Yield the whole table or, with `by`, each of its groups."""
    import pandas as pd

    columns, groups = get_named_columns(table, names), None
    is_dim = any(by in getattr(column, "dims", ()) for column in columns.values())
    if isinstance(weights, str):
        columns.pop(weights, None)
        (weights,) = get_named_columns(table, weights).values()
    if by is not None and not is_dim:
        columns.pop(by, None)
        (groups,) = get_named_columns(table, by).values()
    # Every panel then sees the same evaluation of a lazy frame.
    *values, weights, groups = compute_columns(
        dict(enumerate([*columns.values(), unwrap_single_column(weights), groups]))
    ).values()
    columns = dict(zip(columns, values, strict=True))
    prefix = "" if label is None else f"{label}, "
    if by is None:
        yield _Sample(label, columns, weights)
    elif is_dim:
        for index, key in enumerate(values[0][by].to_numpy()):
            selected = {name: c.isel({by: [index]}) for name, c in columns.items()}
            yield _Sample(f"{prefix}{by} {key}", selected, weights)
    else:
        groups = groups if isinstance(groups, pd.Series) else np.asarray(groups)
        codes, keys = pd.factorize(groups, sort=True, use_na_sentinel=False)
        if len(keys) > MAX_CORNER_SAMPLES:
            raise ValueError(
                f"by={by!r} has {len(keys)} groups, past {MAX_CORNER_SAMPLES}."
            )
        for code, key in enumerate(keys):
            yield _Sample(
                f"{prefix}{by} = {key}", columns, weights, 1 * (codes == code)
            )


def _read_truths(truths: Any, names: list[str]) -> dict[str, Any]:
    if not hasattr(truths, "items"):
        if len(truths) != len(names):
            raise ValueError(
                f"truths has {len(truths)} values for the columns {names}."
            )
        truths = dict(zip(names, truths, strict=True))
    marks: dict[str, Any] = {}
    for key, value in truths.items():
        elements = [name for name in names if name.startswith(f"{key}[")]
        if elements and len(elements) == np.size(value):
            marks |= dict(zip(elements, np.ravel(value), strict=True))
        elif value is not None:
            marks[key] = value
    return key_by_column(marks, names, "truths")


def _fit_layer(
    sample: _Sample,
    bounds: Mapping[str, Bounds],
    periodic: set[str],
    missing: str,
    faults: list[str],
) -> Layer:
    """Fit all that has a density, and append to `faults` a sentence on the rest."""
    from pmfield.bivariate.corner_plot import Layer

    layer = Layer(sample.label, {}, {}, {})
    options = {"weights": sample.weights, "counts": sample.counts, "missing": missing}
    suffix = "" if sample.label is None else f" in {sample.label!r}"
    for name, column in sample.columns.items():
        try:
            values = _read_values({name: column}, sample.counts)
        except ValueError as error:
            faults.append(f"The column {name!r} is left out: {error}")
            continue
        if not np.ptp(values):
            faults.append(f"The column {name!r} is left out{suffix}: it is constant.")
            continue
        try:
            marginal = fit(
                column, bounds.get(name), periodic=name in periodic, **options
            )
        except ValueError as error:
            raise ValueError(f"The column {name!r}{suffix}: {error}") from None
        layer.marginals[name] = marginal
    pairs = list(combinations(layer.marginals, 2))
    for x, y in track_progress(pairs, "fitting pairs"):
        pair = {name: sample.columns[name] for name in (x, y)}
        try:
            layer.joints[x, y] = fit_joint(
                pair,
                (bounds.get(x), bounds.get(y)),
                periodic=(x in periodic, y in periodic),
                **options,
            )
        except ValueError as error:
            faults.append(f"The pair {x!r} and {y!r} has no regions{suffix}: {error}")
            with suppress(ValueError):  # No row may have both values.
                layer.points[x, y] = _read_values(pair, sample.counts)
    return layer


def _read_values(columns: dict[str, Any], counts: Any) -> Array:
    """Return the complete rows as numbers, with the shape (columns, rows)."""
    table = read_table(columns, counts=counts, missing="omit")
    values = [table.select_used(r.representative_values) for r in table.responses]
    return np.array(values, dtype=float)
