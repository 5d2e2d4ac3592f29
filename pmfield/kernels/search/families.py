"""Search the standard families in order, and scan each model that could carry weight.

`search_families` is plain Python that Numba can also inline. So the search with the
chain solver is one call that releases the GIL, and the dense solver shares its code.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pmfield.kernels.compile import Array, inlined, kernel
from pmfield.kernels.density.families import MIXTURE, POWERS
from pmfield.kernels.density.likelihood import Likelihood, expand_likelihood
from pmfield.kernels.field.prior import Prior
from pmfield.kernels.search.breaks import BreakPrior, propose_breaks
from pmfield.kernels.search.candidates import (
    Candidate,
    Cells,
    compiled_build_prior,
    create_fixed_candidate,
    create_tilted_candidate,
    fit_base,
)
from pmfield.kernels.search.mixtures import propose_mixtures
from pmfield.kernels.search.packing import PackedScans, Scan, pack_scans
from pmfield.kernels.search.scans import (
    MARGIN,
    BestComponent,
    HyperparameterGrid,
    ScanPlan,
    estimate_start,
    find_best_component,
    plan_scan,
    scan_chain,
)

# The other kinds of family are the distributions of `fit_family`.
FLAT, BREAKS = -1, -2


class Families(NamedTuple):
    """F families, as columns. `FamilySpec` describes each."""

    coordinates: Array  # (F, 3, G)
    parameter_priors: Array  # (F, 4, 3)
    min_sds: Array
    kinds: NDArray[np.int64]
    orders: NDArray[np.int64]
    is_linear: NDArray[np.bool_]
    break_priors: Array  # (F, 2)
    log_priors: Array
    grids: HyperparameterGrid  # Those of all the families, one after another.
    grid_starts: NDArray[np.int64]  # (F + 1,)


def search_families(
    scan: Callable[[Any, Prior, Array, ScanPlan], tuple[int, Array]],
    likelihood: Likelihood,
    cells: Cells,
    families: Families,
    best: BestComponent,
) -> tuple[list[Scan], BestComponent]:
    """Return the scans, and the best component. `scan` is called as `scan_chain` is."""
    scans: list[Scan] = []
    # For each order, the best field on a linear axis and the index of its scan.
    smooth_bests, smooth_indices = [best, best, best], np.full(3, -1)
    for k in range(families.kinds.size):
        kind, order = families.kinds[k], families.orders[k]
        coordinates, log_prior = families.coordinates[k], families.log_priors[k]
        start, stop = families.grid_starts[k], families.grid_starts[k + 1]
        grid = HyperparameterGrid(
            families.grids.log_prior_variances[start:stop],
            families.grids.log_priors[start:stop],
        )
        base_family_index = k
        if kind == FLAT:
            candidates = [_propose_flat(cells, coordinates, order, log_prior, best)]
        elif kind == MIXTURE:
            candidates = propose_mixtures(
                cells,
                coordinates,
                likelihood,
                log_prior,
                grid.log_priors[0],
                families.min_sds[k],
                best,
            )
        elif kind == BREAKS:
            if smooth_indices[order - 1] < 0:
                continue
            smooth = scans[smooth_indices[order - 1]]
            base_family_index = smooth.family_index
            # Imputed counts have another likelihood, whose weights cannot be compared.
            is_imputed = likelihood.rows is not None
            candidates = propose_breaks(
                smooth.candidate,
                smooth_bests[order - 1],
                likelihood.quadrature,
                expand_likelihood(likelihood, best.log_density.copy()).observed,
                BreakPrior(families.break_priors[k, 0], families.break_priors[k, 1]),
                grid.log_prior_variances[0],
                log_prior,
                -np.inf if is_imputed else best.log_weight - MARGIN,
            )
        else:
            size, prior = 2 if kind == POWERS else 3, families.parameter_priors[k]
            mean, precision = prior[0, :size].copy(), prior[1 : 1 + size, :size].copy()
            base = fit_base(
                kind, mean, precision, coordinates, likelihood, log_prior, best
            )
            candidates = [create_tilted_candidate(cells, base, 0.0, False)]

        is_thorough = kind == FLAT and order == 1
        for candidate in candidates:
            if candidate.base_log_weight <= best.log_weight - MARGIN:
                continue
            log_prior = candidate.log_prior
            plan = plan_scan(grid, log_prior, candidate.start, is_thorough, best)
            first, table = scan(likelihood, candidate.prior, candidate.log_base, plan)
            log_weight = -np.inf
            if len(table):
                scan_best = find_best_component(grid, log_prior, first, table)
                log_weight = scan_best.log_weight
                best = scan_best if log_weight > best.log_weight else best
                if families.is_linear[k] and (
                    smooth_indices[order - 1] < 0
                    or log_weight > smooth_bests[order - 1].log_weight
                ):
                    smooth_bests[order - 1], smooth_indices[order - 1] = (
                        scan_best,
                        len(scans),
                    )
                scans.append(
                    Scan(candidate, start + first, table, k, base_family_index)
                )
            if kind == BREAKS and log_weight < best.log_weight - MARGIN - 1:
                break  # The other configurations would be negligible too.
    return scans, best


@kernel
def _propose_flat(
    cells: Cells, coordinates: Array, order: int, log_prior: float, best: BestComponent
) -> Candidate:
    log_base, prior = coordinates[0], compiled_build_prior(cells, coordinates[1], order)
    start = estimate_start(prior, cells.counts, best)
    return create_fixed_candidate(prior, log_base, log_prior, start, 0)


_search_families, _scan_chain = inlined(search_families), inlined(scan_chain)
_pack_scans = inlined(pack_scans)


@kernel
def search_with_chain_solver(
    likelihood: Likelihood, cells: Cells, families: Families, best: BestComponent
) -> tuple[PackedScans, BestComponent]:
    scans, best = _search_families(_scan_chain, likelihood, cells, families, best)
    return _pack_scans(scans, families.grids, cells.counts.size), best
