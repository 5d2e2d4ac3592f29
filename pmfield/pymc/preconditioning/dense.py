"""Dense preconditioners, from the joint Gaussian approximation of a whole model.

With the covariance L L' the coefficients are mean + L noise, and L is triangular. Each
field gets the coordinates of its own block of L. They whiten its posterior given the
earlier coefficients, with the later ones integrated out.
"""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from pytensor.tensor import TensorVariable
from scipy import linalg
from scipy.special import log_softmax, logsumexp

from pmfield.kernels.compile import Array
from pmfield.kernels.pymc.preconditioner import Preconditioner
from pmfield.pymc.lattice import GRID_SPACING
from pmfield.pymc.preconditioning.barriers import (
    BARRIER_QUANTILE,
    NO_LIMIT,
    choose_barriers,
    compute_clearances,
)
from pmfield.pymc.preconditioning.evidence import EvidenceCurve
from pmfield.pymc.preconditioning.gaussian import Block, JointGaussian, solve_lower
from pmfield.pymc.preconditioning.laplace import fit_joint_gaussian, scan_log_variance
from pmfield.pymc.preconditioning.likelihood import ModelLikelihood
from pmfield.pymc.preconditioning.peaks import find_unresolved_peaks
from pmfield.pymc.variables import get_lattice, get_scale_cutoff

# A preconditioner for each field of a batch, and the evidence for their prior variance.
type FieldResult = tuple[list[Preconditioner], list[EvidenceCurve]]

_DENSE_BLOCK_SIZE = 24  # The best determined modes keep their correlations everywhere.
# Rough fields with unresolved peaks lie on thin, curved ridges. Partly centred
# coordinates shorten the steps there, but a larger value slows the mixing of ell.
_PEAK_CENTRING = 0.48
_LATENT_CENTRING = 0.55  # Higher, because latent values get no stretch.
_SATURATION_SDS = 4.0  # A parameter's linear effect saturates at this distance.
# Two fields are confounded if their squared partial correlations sum to more than this.
_MIN_CONFOUNDING = 0.01
# Barriers are chosen at this quantile of the variance of a confounded field. That field
# absorbs part of any change, so fewer barriers are needed.
_CONFOUNDER_QUANTILE = 0.75
# A field conditions on the earlier ones in its batch if they move it by this many sd.
_MIN_BATCH_COUPLING = 0.3
# An evidence table omits grid nodes for each multiple of this many coefficients.
_COEFFICIENTS_PER_STRIDE = 500
_STEP = 1e-6  # For finite differences of log masses, which are nearly linear.


class _Candidates(NamedTuple):
    """Possible barriers: one for each cell of each density of the model."""

    slopes: Array  # (C, coefficients): the gradient of minus the cell's log mass.
    clearances: Array  # (C,)
    cells: Array  # (C,)


def precondition_jointly(
    likelihood: ModelLikelihood, grids: dict[TensorVariable, Array]
) -> dict[TensorVariable, FieldResult]:
    """Precondition every field, for the log variances in `grids`."""
    gaussian, sample_sizes = fit_joint_gaussian(likelihood, grids)
    candidates = _find_candidates(likelihood, gaussian, sample_sizes)
    if len(gaussian.blocks) == 1:
        [(rv, grid)] = grids.items()
        return {rv: _precondition_single_field(likelihood, gaussian, grid, candidates)}

    grids = {rv: get_lattice(rv).trim_upper_tail(grid) for rv, grid in grids.items()}
    curves: dict[TensorVariable, EvidenceCurve] = {}
    confounders = {}
    for rv in grids:
        free_fields = [u for u in likelihood.get_later_fields(rv) if grids[u].size > 1]
        confounders[rv] = confounder = _find_confounder(gaussian, rv, free_fields)
        if confounder is not None or rv not in curves:
            scanned = {u: grids[u] for u in (rv, confounder) if u is not None}
            curves |= _compute_evidence_curves(likelihood, gaussian, scanned)

    results = {}
    for rv, confounder in confounders.items():
        later_fields = likelihood.get_later_fields(rv)
        base = gaussian
        if confounder is not None:
            quantile = curves[confounder].compute_quantile(_CONFOUNDER_QUANTILE)
            base = gaussian.with_log_variances({confounder: quantile})
        high_log_variance = curves[rv].compute_quantile(BARRIER_QUANTILE)
        batch = _build_batch(base, rv, high_log_variance, candidates, len(later_fields))
        if confounder is not None:
            nodes = (
                base.with_log_variances({confounder: x}) for x in grids[confounder]
            )
            log_ells = np.log(get_lattice(confounder).compute_ell(grids[confounder]))
            batch = [
                preconditioner._replace(
                    grid_start=log_ells[0],
                    grid_spacing=log_ells[1] - log_ells[0],
                    grid_variable=later_fields.index(confounder),
                )
                for preconditioner in _tabulate_approximations(batch, base, rv, nodes)
            ]
        results[rv] = batch, [curves[rv]]
    return results


def _precondition_single_field(
    likelihood: ModelLikelihood,
    gaussian: JointGaussian,
    grid: Array,
    candidates: _Candidates,
) -> FieldResult:
    """The approximation of a model's only field varies with its own log variance."""
    [rv] = likelihood.fields
    peaks = find_unresolved_peaks(likelihood, gaussian)
    if peaks and not peaks.is_censored:
        nodes, log_evidences = peaks.scan_log_variance(grid)
    else:
        nodes, log_evidences = scan_log_variance(likelihood, gaussian, grid)
    curve = _build_curve(rv, grid, log_evidences)
    median = nodes[curve.find_quantile_index(0.5)]
    high = nodes[curve.find_quantile_index(BARRIER_QUANTILE)]
    if peaks:  # They bring their own barriers.
        candidates = _Candidates._make(x[:0] for x in candidates)
    batch = _build_batch(median, rv, high.log_variances[rv], candidates)
    centring = 0.0
    if peaks and not peaks.is_censored:
        centring = _LATENT_CENTRING if likelihood.has_latent_sites else _PEAK_CENTRING
    [result] = _tabulate_approximations(batch, median, rv, nodes, centring)
    result = result._replace(grid_start=grid[0], grid_spacing=GRID_SPACING)
    return [peaks.add_regions(result, high) if peaks else result], [curve]


def _build_curve(
    rv: TensorVariable, grid: Array, log_evidences: Array
) -> EvidenceCurve:
    relative = (log_evidences - log_evidences.max()).clip(-1e3)  # exp underflows there.
    return EvidenceCurve(
        get_lattice(rv).hyperprior, grid, relative, get_scale_cutoff(rv)
    )


def _find_confounder(
    gaussian: JointGaussian, rv: TensorVariable, candidates: list[TensorVariable]
) -> TensorVariable | None:
    """Return the candidate that can best replace `rv` in explaining the data."""
    precisions = gaussian.prior_precision + gaussian.information.diagonal()
    indices = {
        u: np.r_[*(block.amplitudes for block in gaussian.get_blocks(u))]
        for u in (rv, *candidates)
    }

    def compute_confounding(other: TensorVariable) -> float:
        rows, columns = np.ix_(indices[rv], indices[other])
        squares = gaussian.information[rows, columns] ** 2
        return (squares / (precisions[rows] * precisions[columns])).sum()

    confounded = [u for u in candidates if compute_confounding(u) > _MIN_CONFOUNDING]
    return max(confounded, key=compute_confounding, default=None)


def _compute_evidence_curves(
    likelihood: ModelLikelihood,
    gaussian: JointGaussian,
    grids: dict[TensorVariable, Array],
) -> dict[TensorVariable, EvidenceCurve]:
    """Return the evidence of one variable, or the marginals of two confounded ones.

    Often either of two fields could explain the data, so their joint posterior is
    L-shaped. The other's log variance is therefore integrated out, and not fixed.
    """
    stride = 1 + gaussian.mean.size // _COEFFICIENTS_PER_STRIDE
    grids = {rv: grid[::stride] for rv, grid in grids.items()}
    nodes = (
        gaussian.with_log_variances(dict(zip(grids, log_variances, strict=True)))
        for log_variances in itertools.product(*grids.values())
    )
    table = np.array([node.compute_log_evidence(likelihood.evaluate) for node in nodes])
    marginals = [table]
    if len(grids) == 2:
        first, second = (get_lattice(u).compute_log_hyperprior(grids[u]) for u in grids)
        table = table.reshape(first.size, second.size)
        marginals = [logsumexp(table + second, 1), logsumexp(table.T + first, 1)]
    return {
        rv: _build_curve(rv, grids[rv], marginal)
        for rv, marginal in zip(grids, marginals, strict=True)
    }


def _tabulate_approximations(
    batch: list[Preconditioner],
    base: JointGaussian,
    rv: TensorVariable,
    nodes: Iterable[JointGaussian],
    centring: float = 0.0,
) -> list[Preconditioner]:
    """Express each of `nodes` in the modes of `batch`, which was built from `base`.

    The coordinates ignore the fraction `centring` of any rise in the log variance.
    """
    blocks = base.get_blocks(rv)
    roots = [base.covariance_root[b.amplitudes, b.amplitudes] for b in blocks]
    rotations = [base.diagonalise(block)[0] for block in blocks]
    tables: list[list[Array]] = [[] for _ in batch]
    dense = slice(-_DENSE_BLOCK_SIZE, None)
    for node in nodes:
        root = node.covariance_root
        offset = base.mean - node.mean
        rise = node.log_variances[rv] - base.log_variances[rv]
        extra_fraction = np.expm1(centring * np.logaddexp(0, 2 * rise) / 2)
        for k, block in enumerate(blocks):
            amplitudes, earlier = block.amplitudes, slice(block.amplitudes.start)
            # Condition on the earlier coefficients at their mean in `base`.
            noise = solve_lower(root[earlier, earlier], offset[earlier])
            mean = node.mean[amplitudes] + root[amplitudes, earlier] @ noise
            scores = solve_lower(root[amplitudes, amplitudes], roots[k] @ rotations[k])
            prior = batch[k].prior_precisions * np.exp(-node.log_variances[rv])
            precision = scores.T @ scores + np.diag(extra_fraction * prior)
            diagonal = precision.diagonal()
            truncated_precision = np.diag(diagonal)
            truncated_precision[dense, dense] = precision[dense, dense]
            information = (diagonal - prior).clip(0) + 1e-9 * diagonal
            mode_means = rotations[k].T @ solve_lower(roots[k], mean)
            linear_term = truncated_precision @ mode_means
            dense_block = precision[dense, dense].ravel()
            tables[k].append(np.r_[information, linear_term, dense_block])
    return [
        preconditioner._replace(approximations=np.array(table))
        for preconditioner, table in zip(batch, tables, strict=True)
    ]


def _build_batch(
    gaussian: JointGaussian,
    rv: TensorVariable,
    high_log_variance: float,
    candidates: _Candidates,
    scale_count: int = 0,
) -> list[Preconditioner]:
    """Return a preconditioner for each field of `rv`, with `gaussian` as its one node.

    The conditioning values start with `scale_count` log ells, which have no coupling.
    """
    parameter_count = gaussian.blocks[0].cells.start
    dual_bases = [gaussian.prior_modes[b.rv].dual_basis for b in gaussian.blocks]
    # The map from the parameters and cells, which a transform is given, to the noise.
    to_noise = solve_lower(
        gaussian.covariance_root,
        linalg.block_diag(np.eye(parameter_count), *dual_bases),
    )
    sds = gaussian.with_log_variances({rv: high_log_variance}).sds[:parameter_count]
    reference = np.array([gaussian.mean_point, np.zeros(to_noise.shape[1])])
    reference[1, :parameter_count] = 1 / (_SATURATION_SDS * sds)
    padding = (0, 0), (scale_count, 0)
    batch = []
    for block in gaussian.get_blocks(rv):
        result = _build_field(gaussian, block, high_log_variance, to_noise, candidates)
        batch.append(
            result._replace(
                reference=np.pad(reference[:, : result.coupling.shape[1]], padding),
                coupling=np.pad(result.coupling, padding),
            )
        )
    return batch


def _build_field(
    gaussian: JointGaussian,
    block: Block,
    high_log_variance: float,
    to_noise: Array,
    candidates: _Candidates,
) -> Preconditioner:
    amplitudes, root = block.amplitudes, gaussian.covariance_root
    prior = gaussian.prior_modes[block.rv]
    log_variance = gaussian.log_variances[block.rv]
    rotation, prior_fractions, means = gaussian.diagonalise(block)
    paths = np.tensordot((root[amplitudes, amplitudes] @ rotation).T, prior.paths, 1)
    paths[prior_fractions == 0, 1] = 0.0

    first_block = gaussian.get_blocks(block.rv)[0]
    earlier_in_batch = slice(first_block.amplitudes.start, amplitudes.start)
    batch_coupling = solve_lower(
        root[amplitudes, amplitudes], root[amplitudes, earlier_in_batch]
    )
    is_coupled = np.linalg.norm(batch_coupling) > _MIN_BATCH_COUPLING
    boundary = block if is_coupled else first_block
    earlier, conditioning = (
        slice(boundary.amplitudes.start),
        slice(boundary.cells.start),
    )
    mean_slopes = -rotation.T @ to_noise[amplitudes, conditioning]

    slopes, clearances, cells = candidates
    loadings = slopes @ root
    normals = loadings[:, amplitudes] @ rotation
    earlier_variances = (loadings[:, earlier] ** 2).sum(axis=1)
    # The later fields are integrated out, which widens each barrier.
    thicknesses = np.sqrt(1 + (loadings[:, amplitudes.stop :] ** 2).sum(axis=1))
    high_prior = prior_fractions * np.exp(log_variance - high_log_variance)
    rows = normals / np.sqrt(1 - prior_fractions + high_prior)
    lower = choose_barriers(rows, clearances, earlier_variances, thicknesses)
    upper = [_find_opposite_barrier(k, rows, cells, thicknesses) for k in lower]

    # Each upper barrier is this many times as steep as the lower one.
    ratios = -(rows[upper] * rows[lower]).sum(axis=1) / (rows[lower] ** 2).sum(axis=1)
    inverse_ratios = np.where(ratios > 0, 1 / ratios, 0.0)
    centres = normals[lower] @ means
    limits = [
        centres - clearances[lower],
        centres + np.where(ratios > 0, clearances[upper] * inverse_ratios, NO_LIMIT),
        thicknesses[lower],
        np.zeros(len(lower)),
    ]
    # The centres move with the mean, and the clearances with the cells' log masses.
    centre_slopes = normals[lower] @ mean_slopes
    lower_slopes, upper_slopes = (
        loadings[chosen, earlier] @ to_noise[earlier, conditioning]
        for chosen in (lower, upper)
    )
    coupling = [
        mean_slopes,
        centre_slopes - lower_slopes,
        centre_slopes + inverse_ratios[:, None] * upper_slopes,
    ]
    return Preconditioner(
        grid_start=0.0,
        grid_spacing=1.0,
        grid_variable=-1,
        log_volume=prior.log_volume + np.log(root.diagonal()[amplitudes]).sum(),
        approximations=np.r_[1 - prior_fractions, means][None],
        modes=paths,
        dual_basis=rotation.T @ to_noise[amplitudes, block.cells],
        prior_precisions=prior_fractions * np.exp(log_variance),
        normals=np.pad(normals[lower], ((0, 0), (0, 1))),
        limits=np.array(limits),
        region_weights=np.empty(0),
        regions=np.empty(0),
        reference=np.empty((2, 0)),
        coupling=np.vstack(coupling),
    )


def _find_opposite_barrier(
    index: int, rows: Array, cells: Array, thicknesses: Array
) -> int:
    """Return the candidate that limits the same cell from above, or else `index`.

    A field that multiplies a covariate has a barrier at each end of its range.
    """
    projections = rows @ rows[index] / np.linalg.norm(rows[index])
    is_opposite = projections < -0.5 * np.linalg.norm(rows, axis=1)  # Over 120 degrees.
    is_opposite &= cells == cells[index]
    if not is_opposite.any():
        return index
    return int(np.argmin(is_opposite * projections / thicknesses))


def _find_candidates(
    likelihood: ModelLikelihood, gaussian: JointGaussian, sample_sizes: Array
) -> _Candidates:
    """Return the cells of the densities whose barriers imply those of all others."""
    mean = gaussian.mean_point
    selected = _find_extreme_densities(likelihood, gaussian, sample_sizes)
    if not selected:
        return _Candidates(np.empty((0, gaussian.mean.size)), np.empty(0), np.empty(0))

    def select_log_masses(point: Array) -> list[Array]:
        logs = likelihood.compute_log_masses(point)
        return [log_softmax(logs[k][row]).clip(-1e6) for k, row, _ in selected]

    at_mean = select_log_masses(mean)
    steps = (_STEP * np.eye(1, mean.size, k)[0] for k in range(mean.size))
    perturbed = np.array([np.concatenate(select_log_masses(mean + x)) for x in steps])
    slopes = (np.concatenate(at_mean) - perturbed).T / _STEP
    sizes = [size for *_, size in selected]
    clearances = map(compute_clearances, at_mean, sizes, strict=True)
    return _Candidates(
        slopes @ gaussian.basis,
        np.concatenate(list(clearances)),
        np.concatenate([np.arange(logs.size) for logs in at_mean]),
    )


def _find_extreme_densities(
    likelihood: ModelLikelihood, gaussian: JointGaussian, sample_sizes: Array
) -> list[tuple[int, int, float]]:
    """Return indices in the result of `compute_log_masses`, with their sample sizes."""
    # Adding 1 to one field at a time gives its weight in each density.
    points = np.tile(gaussian.mean_point, (len(gaussian.blocks) + 1, 1))
    for point, block in zip(points[1:], gaussian.blocks, strict=True):
        point[block.cells] += 1.0
    cell_counts = np.array([b.cells.stop - b.cells.start for b in gaussian.blocks])
    selected = []
    batches = zip(*map(likelihood.compute_log_masses, points), strict=True)
    for index, logs in enumerate(map(np.array, batches)):
        weights = np.nan_to_num(logs[0, :, 0] - logs[1:, :, 0]).round(6)
        weights[cell_counts != logs.shape[-1]] = 0.0
        # The extreme weights bound the rest. The smallest gives the thinnest barrier.
        extremes = [weights.argmin(1), weights.argmax(1), abs(weights).argmin(1)]
        selected += [
            (index, row, sample_sizes[weights[:, row] != 0].min())
            for row in np.unique(extremes)
            if weights[:, row].any()
        ]
    return selected
