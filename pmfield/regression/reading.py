"""Read the response and the covariates into the rows that the engine fits.

Every step acts on one partition, and the results of all partitions are then combined.
A table in memory is one partition, so a Dask DataFrame gives the same rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pmfield.data.containers import get_column_name, get_table_columns
from pmfield.data.likelihood_rows import select_likelihood_rows
from pmfield.data.support import Support
from pmfield.data.table import ObservationTable, key_by_column, read_table
from pmfield.data.time_encoding import TimeEncoding
from pmfield.kernels.compile import Array
from pmfield.regression.covariates import (
    MAX_COVARIATES,
    Covariate,
    Covariates,
    create_factor,
    create_smooth_covariate,
    is_factor,
    raise_if_not_finite,
)
from pmfield.regression.rows import (
    Indices,
    MemorySource,
    RowBlock,
    RowSource,
    choose_sample,
)
from pmfield.validation import raise_if_count

MIN_VALUES = 4
_TYPE_SAMPLE_SIZE = 1000  # The rows from which a smooth column's encoding is chosen.


class Request(NamedTuple):
    """The arguments of an entry point. A column may be a name in `data`."""

    y: Any
    columns: dict[str, Any]  # The covariates or the labels, by name.
    data: Any
    options: dict[str, Any]  # The other arguments of `read_table`.
    period: Any
    group_name: str  # If it is set, the columns together form one factor.
    has_names: bool
    is_table: bool


class Sample(NamedTuple):
    source: RowSource
    covariates: Covariates
    name: str  # Of the response.
    support: Support
    time_encoding: TimeEncoding
    rows: RowBlock  # All the used rows or, if those are on a cluster, a sample.
    positions: Indices  # Of `rows` in the input.
    input_row_count: int
    omitted_count: int
    level_sums: Array  # (2, groups): Σ count × weight and Σ count × weight².


def build_request(
    y: Any,
    covariates: Any,
    data: Any,
    options: dict[str, Any],
    period: Any = None,
    is_grouped: bool = False,
) -> Request:
    """Name the columns of a table, a 2-D array, a list of columns or one column."""
    is_table = True
    if (table := get_table_columns(covariates)) is not None:
        columns, names = list(table.values()), list(map(str, table))
    else:
        if _is_list_of_columns(covariates, data):
            columns = list(covariates)
        elif not is_grouped and _is_matrix(covariates):
            is_array = hasattr(covariates, "ndim")
            matrix = covariates if is_array else np.array(covariates, object)
            columns = [matrix[:, k] for k in range(matrix.shape[1])]
        else:
            columns, is_table = [covariates], False
        names = list(map(get_column_name, columns))
    if not 1 <= len(columns) <= MAX_COVARIATES:
        raise ValueError(
            f"There must be from 1 to {MAX_COVARIATES} covariates, not {len(columns)}."
        )
    group_name = (", ".join(filter(None, names)) or "group") if is_grouped else ""
    has_names = all(names)
    default_name = "labels" if is_grouped else "t"
    names = [
        name or (f"x{k}" if len(names) > 1 else default_name)
        for k, name in enumerate(names)
    ]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"{len(repeated)} covariate names are repeated: {repeated}.")
    if isinstance(y, str) and y in names and not is_grouped:
        raise ValueError(f"The column {y!r} is both the response and a covariate.")
    by_name = dict(zip(names, columns, strict=True))
    return Request(y, by_name, data, options, period, group_name, has_names, is_table)


def _is_list_of_columns(values: Any, data: Any) -> bool:
    """Distinguish a list of columns or of their names from one column as a list."""
    if not isinstance(values, list | tuple):
        return False
    names = [value for value in values if isinstance(value, str)]
    # Labels repeat, so distinct strings are names, even if they are misspelt.
    has_names = data is not None and len(set(names)) == len(names)
    return all(
        has_names
        if isinstance(value, str)
        else hasattr(value, "__array__") and not isinstance(value, np.generic)
        for value in values
    )


def _is_matrix(values: Any) -> bool:
    if isinstance(values, list):
        return isinstance(values[0], list)
    # Two dimensions may also be those of Markov chains.
    return getattr(values, "ndim", 0) == 2 and "draw" not in getattr(values, "dims", ())


def read_sample(request: Request) -> tuple[Sample, ObservationTable]:
    """Read a table that fits in memory."""
    table = read_partition(request)
    covariates = detect_covariates(request, [list_examples(request, table)])
    rows, positions = encode_partition(request, table, covariates)
    summary = summarize_partition(rows, covariates)
    sample_rows = rows.take(choose_sample(positions.size))
    (response,) = table.responses
    sample = Sample(
        MemorySource(rows),
        complete_covariates(request, covariates, [summary], sample_rows),
        response.name or "y",
        response.support,
        response.time_encoding,
        rows,
        positions,
        table.row_count,
        table.omitted_count,
        summary.level_sums,
    )
    return sample, table


def read_partition(request: Request) -> ObservationTable:
    return read_table(
        [request.y], data=request.data, covariates=request.columns, **request.options
    )


def list_examples(request: Request, table: ObservationTable) -> dict[str, pd.Series]:
    """Return every label of each factor, and a few values of each other column."""
    columns = {name: table.select_used(c) for name, c in table.covariates.items()}
    try:
        if request.group_name:
            return dict(pd.DataFrame(columns).drop_duplicates().items())
        return {
            name: column.drop_duplicates()
            if is_factor(column, name)
            else column.dropna()[:_TYPE_SAMPLE_SIZE]
            for name, column in columns.items()
        }
    except TypeError as error:
        raise ValueError(f"labels must be hashable: {error}") from None


def detect_covariates(
    request: Request, examples: Sequence[Mapping[str, pd.Series]]
) -> Covariates:
    """Choose each covariate's encoding from the `list_examples` of all partitions."""
    columns = {}
    for name in request.columns:
        column = pd.concat([example[name] for example in examples], ignore_index=True)
        # pandas drops the dtype if the partitions have different categories.
        is_categorical = examples[0][name].dtype == "category"
        columns[name] = column.astype("category") if is_categorical else column
    if request.group_name:
        return Covariates((create_factor(request.group_name, list(columns.values())),))
    smooth_names = [name for name in columns if not is_factor(columns[name], name)]
    periods = _split_period(request.period, smooth_names)
    items = tuple(
        create_smooth_covariate(name, column, periods.get(name))
        if name in smooth_names
        else create_factor(name, [column])
        for name, column in columns.items()
    )
    return Covariates(items, request.has_names, request.is_table)


def _split_period(period: Any, smooth_names: list[str]) -> dict[str, Any]:
    if period is None or isinstance(period, Mapping):
        return key_by_column(period or {}, smooth_names, "period")
    if len(smooth_names) != 1:
        raise ValueError(
            f"One period needs one numeric, date or duration covariate, not "
            f"{len(smooth_names)}. Pass a dict by column name."
        )
    return {smooth_names[0]: period}


def encode_partition(
    request: Request, table: ObservationTable, covariates: Covariates
) -> tuple[RowBlock, Indices]:
    """Return the used rows, and their positions in the partition."""
    used = select_likelihood_rows(table)
    positions = used.positions
    columns = [table.select_used(column) for column in table.covariates.values()]
    x = np.empty((positions.size, len(covariates.items)))
    for k, covariate in enumerate(covariates.items):
        if request.group_name:
            x[:, k] = covariate.encode_labels(columns)
        else:
            x[:, k] = covariate.encode(columns[k])
    likelihoods = table.likelihoods
    if (
        likelihoods and likelihoods.index is None
    ):  # Positions label the rows of a group.
        likelihoods = replace(likelihoods, index=pd.RangeIndex(table.row_count))
    rows = RowBlock(
        x,
        used.rows.lower,
        used.rows.upper,
        used.counts,
        np.ones(positions.size) if table.weights is None else table.weights[positions],
        used.rows.noise,
        used.lower_limits,
        used.upper_limits,
        likelihoods and likelihoods.select(positions),
    )
    return rows, positions


class PartitionSummary(NamedTuple):
    row_count: int
    total_count: float
    invalid_counts: Indices  # (2, covariates): of NaN and of infinite values.
    # Of each covariate, and then of the lower and the upper end of the response.
    minima: Array
    maxima: Array
    level_sums: Array  # As in `Sample`, if the only covariate is a factor.


def summarize_partition(rows: RowBlock, covariates: Covariates) -> PartitionSummary:
    x, columns = rows.x, covariates.columns
    minima = np.r_[x.min(axis=0), rows.lower.min(), rows.upper.min()]
    maxima = np.r_[x.max(axis=0), rows.lower.max(), rows.upper.max()]
    invalid_counts = np.zeros((2, len(columns)), int)
    level_sums = np.zeros((2, columns[0].level_count if len(columns) == 1 else 0))
    if not np.isfinite([minima[:-2], maxima[:-2]]).all():
        invalid_counts[:] = np.isnan(x).sum(axis=0), np.isinf(x).sum(axis=0)
    elif level_sums.size:
        for power, sums in enumerate(level_sums, 1):
            masses = rows.counts * rows.weights**power
            sums[:] = np.bincount(x[:, 0].astype(int), masses, sums.size)
    total_count = float(rows.counts.sum())
    return PartitionSummary(
        len(x), total_count, invalid_counts, minima, maxima, level_sums
    )


def complete_covariates(
    request: Request,
    covariates: Covariates,
    summaries: Sequence[PartitionSummary],
    sample_rows: RowBlock,
) -> Covariates:
    """Check the whole table, and set each covariate's range and typical value."""
    row_count = sum(summary.row_count for summary in summaries)
    total_count = sum(summary.total_count for summary in summaries)
    invalid_counts = np.sum([summary.invalid_counts for summary in summaries], axis=0)
    minima = np.min([summary.minima for summary in summaries], axis=0)
    maxima = np.max([summary.maxima for summary in summaries], axis=0)
    if request.group_name:
        advice = 'Give them a label, or pass missing="omit".'
        raise_if_count(invalid_counts[0, 0], row_count, "labels", "are missing", advice)
    for name, counts in zip(covariates.names, invalid_counts.T, strict=True):
        raise_if_not_finite(name, counts[0], counts[1], row_count)
    if total_count < MIN_VALUES:
        raise ValueError(
            f"At least {MIN_VALUES} values of y are needed, not {total_count:g}."
        )
    if np.array_equal(minima[-2:], maxima[-2:]):
        raise ValueError(
            f"All {row_count} values of y are equal, so there is nothing to compare."
        )
    items = []
    masses = sample_rows.counts * sample_rows.weights
    for k, covariate in enumerate(covariates.items):
        values = sample_rows.x[:, k]
        column = covariate.column._replace(
            lower=float(minima[k]), upper=float(maxima[k])
        )
        if covariate.levels:
            typical = float(np.bincount(values.astype(int), masses).argmax())
        else:
            typical = np.quantile(values, 0.5, weights=masses, method="inverted_cdf")
        items.append(replace(covariate, column=column, typical=float(typical)))
        if not request.group_name:
            _require_variation(items[-1], values, row_count)
        # A row of `Likelihoods` carries its own error, so it may be a group.
        if (
            column.level_count == total_count > MIN_VALUES
            and not sample_rows.likelihoods
        ):
            raise ValueError(
                f"Each of the {row_count} rows has a label of its own in the column "
                f"{covariate.name!r}, so nothing shows the spread within a group."
            )
    return replace(covariates, items=tuple(items))


def _require_variation(covariate: Covariate, values: Array, row_count: int) -> None:
    """Raise if a covariate is constant to within roundoff, modulo any period."""
    lower, upper, period, _ = covariate.column
    tolerance = 64 * np.spacing(max(abs(lower), abs(upper)))
    fault = "are equal" if upper - lower <= tolerance else ""
    if period and not fault:
        phases = (values - lower + period / 2) % period - period / 2
        fault = "fall at one point of the cycle" * bool(abs(phases).max() <= tolerance)
    if fault:
        raise ValueError(
            f"All {row_count} covariate values {fault} in the column "
            f"{covariate.name!r}. Leave it out or, if it is the only one, use pmf.fit."
        )
