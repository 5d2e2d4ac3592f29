"""Read a Dask DataFrame into rows that stay on the active cluster."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from pmfield.data.reading import Intervals, read_data
from pmfield.data.support import as_pair
from pmfield.data.table import ObservationTable
from pmfield.regression import reading
from pmfield.regression.covariates import Covariates
from pmfield.regression.reading import Request, Sample
from pmfield.regression.rows import (
    BLOCK_SIZE,
    Indices,
    MemorySource,
    RowBlock,
    Sums,
    add_sums,
    choose_sample,
)

_ROW_OPTIONS = "counts", "weights", "events", "noise"


class DaskSource(NamedTuple):
    """A `RowSource` whose blocks are Dask `Delayed` objects."""

    blocks: list[Any]
    starts: Indices  # The index of each block's first row, and last the row count.

    @property
    def row_count(self) -> int:
        return int(self.starts[-1])

    def take(self, index: Indices) -> RowBlock:
        blocks = _compute_each(RowBlock.take, self.blocks, _split(index, self.starts))
        columns = zip(*(block[:-1] for block in blocks), strict=True)
        return RowBlock._make((*map(np.concatenate, columns), None))

    def sum_blocks(
        self, function: Callable[[RowBlock], Sums], size: int = BLOCK_SIZE
    ) -> Sums:
        import dask

        # `function` may hold large arrays, so all the tasks share one copy.
        shared = dask.delayed(function, traverse=False)
        sums = [
            dask.delayed(_sum_partition)(block, shared, size) for block in self.blocks
        ]
        return reduce(add_sums, dask.compute(*sums))


def _sum_partition(
    rows: RowBlock, function: Callable[[RowBlock], Sums], size: int
) -> Sums:
    return MemorySource(rows).sum_blocks(function, size)


def _split(index: Indices, starts: Indices) -> list[Indices]:
    """Convert increasing indices of rows to indices within each block."""
    pieces = np.split(index, index.searchsorted(starts[1:-1]))
    return [piece - start for piece, start in zip(pieces, starts[:-1], strict=True)]


def _compute_each(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    import dask

    return list(dask.compute(*map(dask.delayed(function), *arguments, strict=True)))


def _persist_each(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    import dask

    return list(dask.persist(*map(dask.delayed(function), *arguments, strict=True)))


def _is_dask_series(value: Any) -> bool:
    return hasattr(type(value), "to_dask_array") and value.ndim == 1


def _map_row_arguments(request: Request, convert: Callable[[Any], Any]) -> Request:
    """Apply `convert` to each argument that may have an entry for every row."""
    y, options = request.y, dict(request.options)
    if isinstance(y, Intervals):
        y = Intervals(convert(y.lower), convert(y.upper))
    else:
        y = convert(y)
    options |= {name: convert(options[name]) for name in _ROW_OPTIONS}
    if options["truncation"] is not None:
        limits = as_pair(options["truncation"], "truncation")
        options["truncation"] = tuple(map(convert, limits))
    columns = {name: convert(column) for name, column in request.columns.items()}
    return request._replace(y=y, columns=columns, options=options, data=None)


class _SeriesKey(NamedTuple):
    """Stands for a Dask Series in a request that is sent to the workers."""

    key: str
    name: Any


def split_request(request: Request) -> tuple[Request, Any] | None:
    """Return a request without Dask Series, and a Dask DataFrame that holds them.

    Return None unless the request is for a Dask table whose rows are independent.
    """
    data, has_other_columns = read_data(request.data) or {}, False
    series: dict[str, Any] = {}

    def replace_series(value: Any) -> Any:
        nonlocal has_other_columns
        if isinstance(value, str) and value in data:
            value = data[value]
        if not _is_dask_series(value):
            is_scalar = (
                value is None or np.isscalar(value) or hasattr(value, "isoformat")
            )
            has_other_columns |= not is_scalar
            return value
        series[key := str(len(series))] = value
        return _SeriesKey(key, value.name)

    template = _map_row_arguments(request, replace_series)
    has_table = request.is_table or request.data is not None
    has_columns = all(isinstance(c, _SeriesKey) for c in template.columns.values())
    if has_other_columns or request.options["dependent"]:
        return None
    if not (has_table and has_columns) or isinstance(template.y, str):
        return None
    return template, series.pop("0").to_frame("0").assign(**series)


class _Partition(NamedTuple):
    table: ObservationTable
    max_weight: float  # `table.weights` are relative to this.


class _Reader:
    """The steps of `reading` for one partition. Dask does not traverse an instance."""

    def __init__(self, template: Request, covariates: Covariates | None = None) -> None:
        self.template, self.covariates = template, covariates

    def read(self, frame: Any, index: int) -> _Partition:
        def insert_series(value: Any) -> Any:
            is_key = isinstance(value, _SeriesKey)
            return frame[value.key].rename(value.name) if is_key else value

        request = _map_row_arguments(self.template, insert_series)
        try:
            table = reading.read_partition(request)
        except ValueError as error:
            raise ValueError(f"In partition {index}: {error}") from None
        if table.weights is None or not table.used_count:
            return _Partition(table, 1.0)
        weights = np.broadcast_to(request.options["weights"], table.row_count)
        return _Partition(table, float(weights[table.weights.argmax()]))

    def describe(self, partition: _Partition) -> dict[str, Any]:
        table, (response,) = partition.table, partition.table.responses
        return {
            "counts": (table.row_count, table.used_count, table.omitted_count),
            "response": (
                response.name or "y",
                response.support,
                response.time_encoding,
            ),
            "max_weight": partition.max_weight,
            "examples": reading.list_examples(self.template, table),
        }

    def encode(self, partition: _Partition, max_weight: float) -> RowBlock:
        assert self.covariates is not None
        rows, _ = reading.encode_partition(
            self.template, partition.table, self.covariates
        )
        return rows._replace(weights=rows.weights * (partition.max_weight / max_weight))

    def summarize(self, rows: RowBlock) -> reading.PartitionSummary:
        assert self.covariates is not None
        return reading.summarize_partition(rows, self.covariates)


def _find_positions(partition: _Partition, index: Indices) -> Indices:
    return partition.table.select_used(np.arange(partition.table.row_count))[index]


def read_partitioned_sample(template: Request, frame: Any) -> Sample:
    """Read the result of `split_request`."""
    reader = _Reader(template)
    partitions = _persist_each(
        reader.read, frame.to_delayed(), range(frame.npartitions)
    )
    descriptions = _compute_each(reader.describe, partitions)
    row_counts, used_counts, omitted_counts = np.transpose(
        [description["counts"] for description in descriptions]
    )
    if not (kept := np.flatnonzero(used_counts)).size:
        raise ValueError(
            f"There are no data: 0 of {row_counts.sum()} rows can be used."
        )
    partitions = [partitions[k] for k in kept]
    descriptions = [descriptions[k] for k in kept]
    name, support, time_encoding = response = descriptions[0]["response"]
    if any(description["response"] != response for description in descriptions):
        raise ValueError(f"The partitions hold different types of times in {name!r}.")

    examples = [description["examples"] for description in descriptions]
    covariates = reading.detect_covariates(template, examples)
    reader = _Reader(template, covariates)
    max_weight = max(description["max_weight"] for description in descriptions)
    blocks = _persist_each(reader.encode, partitions, [max_weight] * kept.size)
    source = DaskSource(blocks, np.r_[0, used_counts[kept].cumsum()])
    summaries = _compute_each(reader.summarize, blocks)
    index = choose_sample(source.row_count)
    rows = source.take(index)
    positions = _compute_each(_find_positions, partitions, _split(index, source.starts))
    offsets = (row_counts.cumsum() - row_counts)[kept]
    return Sample(
        source,
        reading.complete_covariates(template, covariates, summaries, rows),
        name,
        support,
        time_encoding,
        rows,
        np.concatenate(list(map(np.add, positions, offsets, strict=True))),
        int(row_counts.sum()),
        int(omitted_counts.sum()),
        np.sum([summary.level_sums for summary in summaries], axis=0),
    )
