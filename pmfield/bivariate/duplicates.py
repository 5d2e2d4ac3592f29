"""Discount rows that repeat others, exactly or as neighbours in a Markov chain."""

from dataclasses import replace

import numpy as np

from pmfield.bivariate.table import CHUNK_SIZE, Chunk, take_rows, take_subsample
from pmfield.data.effective_size import (
    compute_mean_autocorrelation_time,
    compute_table_kish_size,
    split_chains,
)
from pmfield.data.table import ObservationTable
from pmfield.data.ties.assignment import fit_tie_model
from pmfield.kernels.compile import Array
from pmfield.validation import MAX_ROWS


def discount_duplicates(
    table: ObservationTable, ties: str
) -> tuple[ObservationTable, float]:
    """Return the table with its duplicates merged, and its effective sample size.

    Duplicates, as from resampling or from rejected steps of a chain, become one row of
    more weight. So the fits of the columns do not take them for rounding or atoms.
    """
    size = compute_table_kish_size(table)
    if table.chain_count:
        columns = [split_chains(table, response.lower) for response in table.responses]
        size /= compute_mean_autocorrelation_time(
            [chains[:, : 4 * CHUNK_SIZE] for chains in columns]
        )
    if ties not in ("auto", "duplicates") or table.row_count > MAX_ROWS:
        return table, size
    rows = take_subsample(table)
    if rows.counts.max() <= 1 and np.diff(np.sort(rows.points)).all(axis=1).any():
        return table, size  # A column has no ties.
    rows = rows.merge_equal_rows()
    copy_counts = _count_copies(table, rows, ties)
    if copy_counts.max() > 1 and table.row_count > CHUNK_SIZE:
        rows = take_rows(table, slice(None)).merge_equal_rows()
        copy_counts = _count_copies(table, rows, ties)
    if copy_counts.max() == 1:
        return table, size
    responses = tuple(
        replace(response, lower=column)
        for response, column in zip(table.responses, rows.points, strict=True)
    )
    weights = rows.weights * copy_counts
    merged = ObservationTable(
        responses,
        rows.counts / copy_counts,
        weights / weights.max(),
        omitted_count=table.omitted_count,
    )
    return merged, min(size, compute_table_kish_size(merged))


def _count_copies(table: ObservationTable, rows: Chunk, ties: str) -> Array:
    """Return how many times each of the distinct `rows` was duplicated."""
    if rows.counts.max() <= 1:
        return np.ones(rows.counts.size)
    # The finer column gives the values, so that the order of the two does not matter.
    index = int(np.argmax([np.unique(column).size for column in rows.points]))
    values, keys = rows.points[index], rows.points[1 - index]
    support = table.responses[index].support
    return fit_tie_model(values, support, rows.counts, None, ties, [keys]).copy_counts
