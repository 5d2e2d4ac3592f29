"""Join the scans of a search into a few arrays.

Numba takes a microsecond to convert each array or named tuple to a Python object. For
the separate scans, that would be an eighth of a small search, and would hold the GIL.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pmfield.kernels.compile import Array
from pmfield.kernels.search.candidates import Candidate
from pmfield.kernels.search.scans import HyperparameterGrid
from pmfield.kernels.vector import assign


class Scan(NamedTuple):
    """A candidate, solved from `first_index` on the grids of all the families."""

    candidate: Candidate
    first_index: int
    table: Array  # See `Solver.scan`.
    family_index: int
    base_family_index: int  # For breaks, the family whose field they were added to.


class PackedScans(NamedTuple):
    """M models with P parameters each, and then the columns of their `Components`."""

    # (M, 6): the two family indices of the `Scan`, the two fields for the name of the
    # `Candidate`, P, and where the model starts in `arrays`.
    labels: NDArray[np.int64]
    # For each model, its log base, steps, extra variances, scores and precision.
    arrays: Array
    model_indices: NDArray[np.int64]
    log_prior_variances: Array
    log_priors: Array
    table: Array


def pack_scans(
    scans: list[Scan], grids: HyperparameterGrid, cell_count: int
) -> PackedScans:
    """This is plain Python that Numba can also inline."""
    row_count = size = 0
    for scan in scans:
        row_count += len(scan.table)
        size += (
            3 * cell_count + scan.candidate.scores.size + scan.candidate.precision.size
        )
    packed = PackedScans(
        np.empty((len(scans), 6), np.int64),
        np.empty(size),
        np.empty(row_count, np.int64),
        np.empty(row_count),
        np.empty(row_count),
        np.empty((row_count, 2 + cell_count)),
    )
    row = size = 0
    for k in range(len(scans)):
        candidate, first_index, table, family_index, base_family_index = scans[k]
        prior, log_base, scores, precision = candidate[:4]
        label = packed.labels[k]
        label[0], label[1] = family_index, base_family_index
        label[2], label[3] = candidate.break_or_normal_count, candidate.has_equal_sds
        label[4], label[5] = len(precision), size
        for array in (
            log_base,
            prior.steps,
            prior.extra_variance,
            scores.reshape(scores.size),
            precision.reshape(precision.size),
        ):
            assign(packed.arrays[size : size + array.size], array)
            size += array.size
        for j in range(len(table)):
            packed.model_indices[row] = k
            packed.log_prior_variances[row] = grids.log_prior_variances[first_index + j]
            packed.log_priors[row] = (
                candidate.log_prior + grids.log_priors[first_index + j]
            )
            assign(packed.table[row], table[j])
            row += 1
    return packed
