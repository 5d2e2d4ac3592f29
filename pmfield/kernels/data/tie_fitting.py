"""EM for the model of ties that `data/ties/dirichlet_process.py` describes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pmfield.kernels.compile import Array, inlined, kernel
from pmfield.kernels.data.dirichlet_process import (
    Flags,
    ValueCounts,
    count_new_draws,
    fit_overdispersion,
    select_point_masses,
)
from pmfield.kernels.density.quadrature import Quadrature
from pmfield.kernels.field.chain import allocate_factor, compute_covariances, factorise
from pmfield.kernels.field.modes import scan_modes
from pmfield.kernels.field.prior import Prior, build_chain
from pmfield.kernels.vector import add_scaled, assign, dot, sum_values

# The grid of the base density's log prior variance, under a Cauchy hyperprior.
_LOG_PRIOR_VARIANCES = np.arange(-6.0, 24.0, 2.0)
_LOG_HYPERPRIOR = -np.log(np.pi * 2 * (1 + (_LOG_PRIOR_VARIANCES / 4) ** 2))
_FIRST_GRID_INDEX = 4
# A rough enough field fits any ties, as a comb. So its Occam penalty is increased.
_OCCAM_MULTIPLIER = 1.3
_MAX_ITERATIONS = 8
_FRACTION_UPDATES = 4  # In each iteration. They are cheap beside a fit of the field.
# EM stops at a change in log evidence below the first, or a loss above the second.
_EVIDENCE_TOLERANCE, _MAX_EVIDENCE_LOSS = 0.3, 3.0


class BasePriors(NamedTuple):
    """P equally probable priors of the base density, which is constant in G bins."""

    orders: NDArray[np.int64]
    steps: Array  # (P, G)
    periodic: bool


class CellWidths(NamedTuple):
    """The cells of W precisions, finest first, as fractions of the data's range."""

    widths: Array  # (W, K): of the interval that rounds to each value, or 0.
    exposures: Array  # (W, G): their sum over all the possible values in each bin.
    log_prior: float


class ProcessFit(NamedTuple):
    """The estimates of EM for one rounding."""

    log_evidence: float
    fractions: Array  # (W,): of the new values that have each precision.
    overdispersion: float  # N / alpha, or 0 for independent draws from p.
    is_point_mass: Flags  # (K,)
    expected_counts: Array  # (K,): N p_j.
    is_rough: bool  # Whether the base density spends much on fitting noise.


@kernel
def run_em(
    values: ValueCounts,
    priors: BasePriors,
    cells: CellWidths,
    new_draw_counts: Array,
    is_point_mass: Flags,
) -> ProcessFit:
    """Run EM from the last two arguments, and return its best iterate.

    `new_draw_counts` is the expected number of times each value was drawn from p.
    """
    counts, bin_index = values.counts, values.bin_index
    precision_count, bin_count = cells.exposures.shape
    bin_fractions = _sum_by_bin(np.full(counts.size, 1 / counts.size), bin_index)
    grid_indices = np.full(priors.orders.size, _FIRST_GRID_INDEX)
    fractions = np.full(precision_count, 1 / precision_count)
    density, overdispersion = np.ones(bin_count), 0.0
    starts_with_point_masses = is_point_mass.any()
    best = ProcessFit(-np.inf, fractions, 0.0, is_point_mass, counts, True)
    for _ in range(_MAX_ITERATIONS):
        size, new_counts, exposures = _exclude_point_masses(
            values, cells, new_draw_counts, is_point_mass
        )
        if np.count_nonzero(new_counts) < 2:
            break
        for _ in range(_FRACTION_UPDATES if precision_count > 1 else 0):
            fractions = _update_fractions(
                fractions, cells.widths, exposures, new_counts, density
            )
        density, log_variances, occam_penalty = _fit_base_density(
            priors,
            grid_indices,
            _sum_by_bin(new_counts, bin_index),
            _sum_rows(fractions, exposures),
        )

        probabilities = _sum_rows(fractions, cells.widths)
        positions, expected_counts = np.empty(counts.size), np.empty(counts.size)
        bin_widths = _sum_rows(fractions, cells.exposures)
        for k in range(counts.size):
            i = bin_index[k]
            positions[k] = probabilities[k] * (bin_fractions[i] / bin_widths[i])
            probabilities[k] *= density[i]
            expected_counts[k] = size * probabilities[k]
        was_overdispersed = overdispersion > 0
        overdispersion, log_likelihood = fit_overdispersion(
            values, probabilities, is_point_mass
        )
        point_mass_log_prior, selected = select_point_masses(
            values,
            is_point_mass,
            expected_counts,
            positions,
            log_variances,
            overdispersion,
        )
        log_evidence = log_likelihood + point_mass_log_prior + cells.log_prior
        log_evidence -= _OCCAM_MULTIPLIER * occam_penalty
        log_evidence -= (precision_count - 1) * np.log(size) / 2  # As in BIC.

        gain = log_evidence - best.log_evidence
        if gain > 0:
            is_rough = occam_penalty > 4 + bin_count / 4
            best = ProcessFit(
                log_evidence,
                fractions,
                overdispersion,
                is_point_mass,
                expected_counts,
                is_rough,
            )
        if abs(gain) < _EVIDENCE_TOLERANCE or gain < -_MAX_EVIDENCE_LOSS:
            break
        if not overdispersion:
            if starts_with_point_masses and not selected.any():
                break  # It would repeat the run that starts without them.
            is_single = precision_count == 1 and not was_overdispersed
            if is_single and np.array_equal(selected, is_point_mass):
                break  # A fixed point.
        new_draw_counts = count_new_draws(values, expected_counts, overdispersion)
        is_point_mass = selected
    return best


@kernel
def _exclude_point_masses(
    values: ValueCounts, cells: CellWidths, new_draw_counts: Array, is_point_mass: Flags
) -> tuple[float, Array, Array]:
    """Return the sample size, the new draws and the exposures, without those cells."""
    size, new_counts, exposures = 0.0, new_draw_counts.copy(), cells.exposures.copy()
    for k in range(new_counts.size):
        if not is_point_mass[k]:
            size += values.counts[k]
            continue
        new_counts[k], i = 0.0, values.bin_index[k]
        for w in range(len(exposures)):
            remainder = exposures[w, i] - cells.widths[w, k]
            exposures[w, i] = max(remainder, 1e-9 * cells.exposures[w, i])
    return size, new_counts, exposures


@kernel
def _update_fractions(
    fractions: Array, widths: Array, exposures: Array, new_counts: Array, density: Array
) -> Array:
    rates, result = _sum_rows(fractions, widths), np.empty(fractions.size)
    for k in range(rates.size):
        rates[k] = new_counts[k] / rates[k]
    for w in range(result.size):
        observed = dot(widths[w], rates) + 0.5
        result[w] = fractions[w] * observed / (dot(exposures[w], density) + 1e-300)
    total = sum_values(result)
    for w in range(result.size):
        result[w] /= total
    return result


@inlined
def _fit_base_density(
    priors: BasePriors, grid_indices: NDArray[np.int64], counts: Array, exposures: Array
) -> tuple[Array, Array, float]:
    """Return the density of the new draws, the variance of its log, and its penalty.

    Each prior's scan begins at its entry of `grid_indices`, which moves to the best.
    """
    bin_count, size, total = counts.size, sum_values(counts), sum_values(exposures)
    widths, zeros = np.zeros(bin_count), np.zeros(bin_count)
    add_scaled(widths, 1 / total, exposures)
    quadrature = Quadrature(widths, np.empty(0))
    grid, log_hyperprior = _LOG_PRIOR_VARIANCES.copy(), _LOG_HYPERPRIOR.copy()
    table, state = np.empty((grid.size, 2 + bin_count)), np.empty((2, bin_count))
    logs, min_width = np.empty(bin_count), np.median(widths) / 100 + 1e-300
    for i in range(bin_count):
        logs[i] = np.log((counts[i] / size + 0.3 / bin_count) / (widths[i] + min_width))

    best, max_log_weight, log_evidence = -1, -np.inf, -np.inf
    for k in range(grid_indices.size):
        assign(state[0], logs)
        prior, is_thorough = _get_prior(priors, k, zeros), np.bool_(False)
        work = prior, grid, quadrature, counts, zeros, is_thorough, state, table
        first, stop = scan_modes(work, log_hyperprior, grid_indices[k], -np.inf, 2.0)
        peak = -np.inf
        for j in range(first, stop):
            log_weight = table[j, 0] - table[j, 1] + log_hyperprior[j]
            log_evidence = np.logaddexp(log_evidence, log_weight)
            if log_weight > peak:
                peak, grid_indices[k] = log_weight, j
        if peak > max_log_weight:
            best, max_log_weight = k, peak
            assign(logs, table[grid_indices[k], 2:])
    if best < 0:
        return np.full(bin_count, 1 / total), zeros, 0.0

    density, weights = np.empty(bin_count), np.empty(bin_count)
    for i in range(bin_count):
        density[i] = np.exp(min(max(logs[i], -200.0), 200.0)) / total
        weights[i] = size * exposures[i] * density[i]
    chain = build_chain(_get_prior(priors, best, zeros), grid[grid_indices[best]])
    factor = allocate_factor(chain)
    factorise(chain, weights, factor)
    log_variances = compute_covariances(chain, factor)[0]
    return density, log_variances, dot(counts, logs) - log_evidence


@kernel
def _get_prior(priors: BasePriors, index: int, zeros: Array) -> Prior:
    order, steps = priors.orders[index], priors.steps[index]
    anchor = (steps.size - 1 + priors.periodic) / 2
    return Prior(order, priors.periodic, steps, zeros, anchor, 4.0, 4.0, 1.0)


@kernel
def _sum_by_bin(values: Array, bin_index: NDArray[np.intp]) -> Array:
    sums = np.zeros(bin_index[-1] + 1)
    for k in range(values.size):
        sums[bin_index[k]] += values[k]
    return sums


@kernel
def _sum_rows(weights: Array, rows: Array) -> Array:
    """Return `weights @ rows`."""
    sums = np.zeros(rows.shape[1])
    for k in range(weights.size):
        add_scaled(sums, weights[k], rows[k])
    return sums
