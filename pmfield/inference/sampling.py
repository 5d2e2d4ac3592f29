"""Exact posterior draws of a density, by elliptical slice sampling."""

from collections.abc import Callable

import numpy as np

from pmfield.inference.convergence import warn_not_converged
from pmfield.kernels.compile import Array
from pmfield.kernels.field.chain import Chain, Factor, draw_fields
from pmfield.kernels.field.elliptical_slice import Target, run_slice_steps
from pmfield.progress import track_progress

# Returns that many centred draws of a Gaussian approximation with the precision K + P,
# and P times each.
type Proposer = Callable[[int], tuple[Array, Array]]

_WARM_UP_STEPS, _MAX_INITIAL_THINNING = 40, 100
# Tripling these does not measurably change the regret or the coverage of rows.
_BRIEF_WARM_UP_DRAWS, _BRIEF_THINNING = 3, 4
_MAX_BATCH_VALUES = 2**18  # Proposals times cells in memory at once.
_MAX_WORK = 5e7  # Steps times cells, which takes a few seconds.


def create_chain_proposer(
    chain: Chain,
    factor: Factor,
    precision: Array,
    rng: np.random.Generator,
    extra_root: Array | None = None,
) -> Proposer:
    """Return a sampler of N(0, (K + diag(precision))⁻¹), without its constant mode.

    Each row of `extra_root` is added with a standard normal coefficient.
    """

    def propose(size: int) -> tuple[Array, Array]:
        fields = rng.standard_normal((size, precision.size))
        draw_fields(chain, factor, fields)
        if extra_root is not None:
            fields += rng.standard_normal((size, len(extra_root))) @ extra_root
        fields -= (fields @ precision / precision.sum())[:, None]
        return fields, fields * precision

    return propose


def sample_log_densities(
    target: Target,
    widths: Array,
    propose: Proposer,
    size: int,
    rng: np.random.Generator,
) -> Array:
    """Return `size` draws of the log density, thinned to be nearly independent.

    Warns if they are worth under a tenth as many independent draws at the work limit.
    """
    cell_count = widths.size
    state, draws = np.zeros((2, cell_count)), np.empty((size, cell_count))
    batch_size = max(1, _MAX_BATCH_VALUES // cell_count)

    def fill(rows: Array, thinning: int) -> float:
        """Take `thinning` steps for each row, and return the mean renewed fraction."""
        step_counts = np.diff(np.r_[0:thinning:batch_size, thinning]) * len(rows)
        renewed = [
            run_slice_steps(target, state, *propose(count), rng, rows)
            for count in step_counts
        ]
        return float(np.mean(renewed))

    def estimate_thinning(step_count: int) -> int:
        renewed = max(fill(draws[:1], step_count), 1 / _MAX_INITIAL_THINNING)
        return int(np.ceil(1 / renewed))

    fill(draws[:1], _WARM_UP_STEPS // 2)
    thinning = estimate_thinning(
        _WARM_UP_STEPS // 4 * estimate_thinning(_WARM_UP_STEPS)
    )
    work = float(size * cell_count)
    if (rows := target.likelihood.rows) is not None:
        work += size * (rows.span_weights.size / 16 + 8 * rows.start.size)
    while True:
        row_count = max(1, batch_size // thinning)
        for start in track_progress(range(0, size, row_count), "slice sampling"):
            fill(draws[start : start + row_count], thinning)
        # Along a curved ridge, even long steps can leave the draws correlated.
        correlation = _bound_autocorrelation(draws + np.log(widths))
        if correlation <= 0.5:
            return draws
        if 4 * thinning * work > _MAX_WORK:
            break
        thinning *= 4
    if (1 - correlation) / (1 + correlation) < 0.1:
        warn_not_converged(
            f"The slice sampler reached its work limit with an autocorrelation of "
            f"{correlation:.2f} in {size} draws, so intervals may be too narrow. "
            "See Draws.ess and Fit.check."
        )
    return draws


def sample_briefly(
    target: Target, propose: Proposer, size: int, rng: np.random.Generator
) -> Array:
    """Return `size` draws at a fixed cost. They suit averages, but are correlated."""
    cell_count = target.log_density.size
    draws = np.empty((_BRIEF_WARM_UP_DRAWS + size, cell_count))
    proposals = propose(_BRIEF_THINNING * len(draws))
    run_slice_steps(target, np.zeros((2, cell_count)), *proposals, rng, draws)
    return draws[_BRIEF_WARM_UP_DRAWS:]


def _bound_autocorrelation(log_masses: Array) -> float:
    """Return a lower bound on the largest lag-1 autocorrelation of a cell with mass."""
    size, cell_count = log_masses.shape
    if size < 30:
        return 0.0
    logs = log_masses[:, np.exp(log_masses).mean(axis=0) >= 0.2 / cell_count]
    squared_jumps = np.mean(np.diff(logs, axis=0) ** 2, axis=0)
    # The variance is reduced by three standard errors.
    variances = logs.var(axis=0) * (1 - 3 / np.sqrt(size))
    return float(1 - np.min(squared_jumps / (2 * variances + 1e-300), initial=1.0))
