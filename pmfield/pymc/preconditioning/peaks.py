"""Preconditioning for a field whose peaks have known masses but unknown shapes.

Noisy data determine the mass and the rough position of each peak, and allow any width
that is small enough. The mode has the widest peaks, but most of the posterior lies
where they are sharper. There it is the same at every prior variance, apart from the
amplitude of the field. Censored data determine only the mass beyond their limit, so
that region is treated like a peak.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.signal import find_peaks
from scipy.special import logsumexp, softmax

from pmfield.kernels.compile import Array
from pmfield.kernels.field.chain import solve_fields
from pmfield.kernels.pymc.lattice import build_path
from pmfield.kernels.pymc.mode_regions import linearise_region_masses
from pmfield.kernels.pymc.preconditioner import Preconditioner
from pmfield.pymc.lattice import GRID_SPACING, Lattice
from pmfield.pymc.preconditioning.barriers import NO_LIMIT, choose_barriers
from pmfield.pymc.preconditioning.gaussian import Block, JointGaussian
from pmfield.pymc.preconditioning.laplace import (
    MAX_EVIDENCE_DROP,
    extend_scan,
)
from pmfield.pymc.preconditioning.likelihood import ModelLikelihood
from pmfield.pymc.variables import get_lattice

# A peak needs this prominence in the log density, this height relative to the highest,
# and this many cells between itself and the next.
_MIN_PROMINENCE = 0.3
_MIN_RELATIVE_HEIGHT = 1e-3
_MIN_PEAK_DISTANCE = 4
_MIN_FIELD_RANGE = 4.0  # A flatter field has no peaks to sharpen.
# Losses of log likelihood, in nats, that the data notice, oppose and rule out.
_SMALL_LOSS, _SIGNIFICANT_LOSS, _MAX_LOSS = 1.0, 3.0, 5.0
# The fractions of a peak's mass that are tried in a single cell.
_TRIAL_FRACTIONS = (0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4)
_MIN_CLEARANCE = 1.5  # From the mode to a barrier.
_MAX_SUMMIT_CELLS = 24  # They use up barriers, so more are thinned.
# Even these coordinates leave thin ridges, and minor peaks that come and go. Stretching
# one pair of coordinates far halves the steps of NUTS, and stretching a third of them
# less lengthens its trajectories. See `kernels/pymc/stretch.py`.
_FIRST_STRETCH, _OTHER_STRETCH = 6.0, 2.0
# Regions are shifted by the smoothest path at this much more than the log variance.
_SHIFT_VARIANCE_OFFSET = 12.0
_CONSTRAINT_PRECISION = 1e8  # It dominates the prior, and so fixes a cell's value.


def find_unresolved_peaks(
    likelihood: ModelLikelihood, gaussian: JointGaussian
) -> Peaks | None:
    """Return the peaks or the censored ends of the posterior mode, if it has any."""
    if likelihood.has_tilted_field:  # Its peaks are not those of the density.
        return None
    peaks = Peaks(likelihood, gaussian)
    return (
        peaks if peaks.is_censored or np.ptp(peaks.field) > _MIN_FIELD_RANGE else None
    )


@dataclass(frozen=True)
class Peaks:
    """The peaks of the posterior mode of a model that has a single field."""

    likelihood: ModelLikelihood
    gaussian: JointGaussian

    @property
    def log_variance(self) -> float:
        return self.gaussian.log_variances[self._block.rv]

    @property
    def is_censored(self) -> bool:
        return len(self._censoring_masks) > 1

    @property
    def field(self) -> Array:
        return self.gaussian.mean_point[self._block.cells]

    def scan_log_variance(self, grid: Array) -> tuple[list[JointGaussian], Array]:
        """Return the Gaussian and its log evidence at each node of `grid`.

        The field is scaled up with the prior's sd, as far as that raises the evidence.
        """
        gaussians: list[JointGaussian] = []
        log_evidences: list[float] = []
        log_scale = 0.0
        for log_variance in grid:
            if gaussians and log_evidences[-1] < max(log_evidences) - MAX_EVIDENCE_DROP:
                break
            max_log_scale = max(log_variance - self.log_variance + 1, 0.0) / 2
            log_scales = log_scale + np.linspace(0, GRID_SPACING / 2, 3)
            log_scales = np.unique(log_scales.clip(max=max_log_scale))
            trials = [self._scale_field(np.exp(x), log_variance) for x in log_scales]
            values = [t.compute_log_evidence(self._evaluate_shifted) for t in trials]
            best = np.argmax(values)
            gaussians.append(trials[best])
            log_evidences.append(values[best])
            log_scale = log_scales[best]
        return extend_scan(gaussians, log_evidences, grid)

    def add_regions(
        self, preconditioner: Preconditioner, high_variance: JointGaussian
    ) -> Preconditioner:
        """Add the mode regions, and barriers that are relative to their masses."""
        rv, cells, amplitudes = self._block
        region_weights, tangents = self._regions[:, 0].T, self._regions[:, 3]
        central_cells = tangents.argmax(axis=1)
        # Each row gives one cell of the field, relative to the central cells.
        contrasts = np.eye(len(region_weights))
        contrasts[:, central_cells] -= region_weights
        log_widths = contrasts @ np.log(self._lattice.cell_fractions)
        max_fractions = self._find_max_fractions()
        at_mode = contrasts @ self.field - region_weights @ np.log(tangents.max(axis=1))
        # Half the allowed fraction, because the neighbouring cells gain mass too.
        lower = np.minimum(
            log_widths - np.log(max_fractions / 2), at_mode - _MIN_CLEARANCE
        )
        # A cell that may hold a whole peak has no limit. Such cells come first, so that
        # the region's mass is known for the others.
        summit_cells = np.setdiff1d(np.flatnonzero(max_fractions == 1), central_cells)
        lower[summit_cells] = -NO_LIMIT
        required = summit_cells[:: 1 + summit_cells.size // _MAX_SUMMIT_CELLS]
        clearances = (contrasts @ high_variance.mean_point[cells] - lower).clip(0)
        modes = self.gaussian.prior_modes[rv].paths[:, 0].T
        rows = contrasts @ modes @ high_variance.covariance_root[amplitudes, amplitudes]
        chosen = choose_barriers(rows, clearances, required=required)
        limits = np.array(np.broadcast_arrays(lower, NO_LIMIT, 1.0, log_widths))
        normals = contrasts[chosen] @ preconditioner.modes[:, 0].T
        # The many coordinates of latent values already make the steps short.
        is_stretched = not (self.is_censored or self.likelihood.has_latent_sites)
        stretch_factors = np.full(is_stretched * (len(modes) // 3), _OTHER_STRETCH)
        stretch_factors[:1] = _FIRST_STRETCH
        return preconditioner._replace(
            stretch_factors=stretch_factors,
            normals=np.pad(normals, ((0, 0), (0, 1))),
            limits=limits[:, chosen],
            region_weights=region_weights[chosen],
            regions=self._regions,
            coupling=np.pad(preconditioner.coupling, ((0, 2 * len(chosen)), (0, 0))),
        )

    @property
    def _block(self) -> Block:
        return self.gaussian.blocks[0]

    @property
    def _lattice(self) -> Lattice:
        return get_lattice(self._block.rv)

    @cached_property
    def _masses(self) -> Array:
        return softmax(np.log(self._lattice.cell_fractions) - self.field)

    @cached_property
    def _max_log_likelihood(self) -> float:
        return self.likelihood.evaluate(self.gaussian.mean_point)[0]

    def _compute_loss(self, fractions: np.ndarray, target: int | None = None) -> float:
        """Return the log likelihood lost by removing `fractions` of the cells' masses.

        That mass moves to the cell `target`, if there is one.
        """
        removed = 0.99 * fractions * self._masses  # So that the field stays finite.
        masses = self._masses - removed
        if target is not None:
            masses[target] += removed.sum()
        field = -np.log(masses / self._lattice.cell_fractions + 1e-100)
        point = np.r_[self.gaussian.mean[: self.likelihood.parameter_count], field]
        return self._max_log_likelihood - self.likelihood.evaluate(point)[0]

    @cached_property
    def _censoring_masks(self) -> np.ndarray:
        """The uncensored cells, and then each end within which mass can move freely."""
        indices = np.arange(self.field.size)
        uncensored = np.ones(indices.size, bool)
        ends = []
        for distances in (
            () if self._lattice.grid.periodic else (indices, indices[::-1])
        ):
            width = self._count_free_cells(distances, _SMALL_LOSS)
            is_wide = width >= max(indices.size / 8, _MIN_PEAK_DISTANCE)
            if is_wide and self._compute_loss(distances < width) > _SIGNIFICANT_LOSS:
                ends.append(distances < 0.75 * width)  # The rest is a transition.
                uncensored &= distances >= self._count_free_cells(distances, _MAX_LOSS)
        return np.array([uncensored, *ends] if uncensored.any() else [uncensored])

    def _count_free_cells(self, distances: np.ndarray, max_loss: float) -> int:
        """Return how many cells can give half their mass to the one at distance 0."""
        end_cell = int(distances.argmin())

        def exceeds_max_loss(distance: int) -> bool:
            return self._compute_loss((distances <= distance) / 2, end_cell) > max_loss

        return bisect_left(range(1, distances.size), True, key=exceeds_max_loss)

    def _find_region_masks(self) -> np.ndarray:
        """Return the cells of each peak that the likelihood requires."""
        if self.is_censored:
            return self._censoring_masks
        is_periodic = self._lattice.grid.periodic
        logs = self.field.min() - self.field
        wrap_index = logs.argmin() if is_periodic else 0
        padded_indices, _ = find_peaks(
            np.pad(np.roll(logs, -wrap_index), 1, constant_values=-np.inf),
            height=np.log(_MIN_RELATIVE_HEIGHT),
            distance=_MIN_PEAK_DISTANCE,
            prominence=_MIN_PROMINENCE,
        )
        summits = np.sort((padded_indices - 1 + wrap_index) % logs.size)
        cells = np.arange(logs.size)
        while summits.size > 1:
            distances = np.abs(cells - summits[:, None])
            if is_periodic:
                distances = np.minimum(distances, logs.size - distances)
            masks = distances.argmin(axis=0) == np.arange(summits.size)[:, None]
            losses = [self._compute_loss(mask) for mask in masks]
            if min(losses) > _SIGNIFICANT_LOSS:
                # The regions omit the middle half of the interval between two peaks.
                nearest, second_nearest = np.sort(distances, axis=0)[:2]
                is_included = 3 * nearest <= second_nearest
                if not is_periodic:
                    is_included |= (cells < summits[0]) | (cells > summits[-1])
                return masks & is_included
            summits = np.delete(summits, np.argmin(losses))
        return np.ones((1, logs.size), bool)

    @cached_property
    def _regions(self) -> Array:
        """The `regions` of `kernels/pymc/mode_regions.py`.

        Each shift has the smallest prior penalty. Any other would change the field's
        slope at its centre, whose prior does not weaken as the variance grows.
        """
        lattice, masks = self._lattice, self._find_region_masks()
        log_masses = np.log(lattice.cell_fractions) - self.field
        is_fixed = masks.any(axis=0)
        chain, factor = lattice.factorise(
            self.log_variance + _SHIFT_VARIANCE_OFFSET,
            np.where(is_fixed, _CONSTRAINT_PRECISION, 0.0),
        )
        interpolated = solve_fields(chain, factor, _CONSTRAINT_PRECISION * masks)
        regions = []
        for mask, shift in zip(
            masks, np.where(is_fixed, masks, interpolated), strict=True
        ):
            tangent = softmax(np.where(mask, log_masses, -np.inf))
            # This scale makes the shift 0 at the mode.
            scale = np.exp(-tangent @ self.field - logsumexp(log_masses[mask]))
            path = build_path(lattice.prior, chain, shift)
            regions.append([*path, mask * lattice.cell_fractions * scale, tangent])
        return np.array(regions)

    def _scale_field(self, scale: float, log_variance: float) -> JointGaussian:
        """Return the Gaussian of a field scaled in all but its peaks' masses."""
        gaussian, (rv, _, amplitudes) = self.gaussian, self._block
        modes = gaussian.prior_modes[rv]
        shifts, tangents = self._regions[:, 0], self._regions[:, 3]
        projection = (modes.dual_basis @ shifts.T) @ (tangents @ modes.paths[:, 0].T)
        unscale = np.eye(gaussian.mean.size)
        complement = unscale[amplitudes, amplitudes] - projection
        unscale[amplitudes, amplitudes] = projection + complement / scale
        return replace(
            gaussian,
            log_variances={rv: log_variance},
            information=unscale.T @ gaussian.information @ unscale,
            linear_term=unscale.T @ gaussian.linear_term,
        )

    def _evaluate_shifted(self, point: Array) -> tuple[float, Array]:
        """Evaluate the likelihood after the regions are shifted to their masses."""
        cells, lattice = self._block.cells, self._lattice
        chain = lattice.build_chain(self.log_variance + _SHIFT_VARIANCE_OFFSET)
        path = build_path(lattice.prior, chain, point[cells])
        linearise_region_masses(chain, self._regions, path, 1.0)
        return self.likelihood.evaluate(np.r_[point[: cells.start], path[0]])

    def _find_max_fractions(self) -> Array:
        """Return the fraction of its nearest peak's mass that each cell can hold."""
        memberships = self._regions[:, 0].clip(0, 1)
        max_fractions = np.ones(self.field.size)
        for cell, region in enumerate(memberships.argmax(axis=0)):
            if self._compute_loss(memberships[region], cell) < _MAX_LOSS:
                continue

            def is_allowed(x: float, cell: int = cell, region: int = region) -> bool:
                return self._compute_loss(x * memberships[region], cell) < _SMALL_LOSS

            index = bisect_left(_TRIAL_FRACTIONS[:-1], True, key=is_allowed)
            max_fractions[cell] = _TRIAL_FRACTIONS[index]
        return max_fractions
