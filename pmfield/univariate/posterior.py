"""The model average of a fit: its mean curve, its band and its draws."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from pmfield.core.curve import Curve
from pmfield.core.density import Density, create_density
from pmfield.core.draws import Draws
from pmfield.core.grid import Grid
from pmfield.core.likelihood import build_quadrature
from pmfield.inference.averaging import (
    ModelAverage,
    average_models,
    compute_log_evidence,
)
from pmfield.inference.calibration import UNCALIBRATED, Calibration
from pmfield.inference.sampling import sample_briefly, sample_log_densities
from pmfield.inference.solver import Solver
from pmfield.kernels.compile import Array
from pmfield.kernels.density.averages import compute_log_mean, mix_curves
from pmfield.kernels.density.likelihood import expand_likelihood
from pmfield.kernels.density.mixture_quantiles import compute_mixture_quantiles
from pmfield.kernels.density.quadrature import Quadrature, normalise
from pmfield.kernels.density.tail_models import evaluate_contamination
from pmfield.kernels.field.elliptical_slice import Target
from pmfield.kernels.field.smoothing import compute_smoothing_offset
from pmfield.progress import track_progress
from pmfield.univariate.components import Component, Components
from pmfield.univariate.weighting import DesignEffects, free_exposure, inflate_cdfs
from pmfield.validation import require_finite

# An order-1 mode is smoothed if it has this weight and this Occam term, in nats.
_MIN_SMOOTHED_WEIGHT, _MIN_SMOOTHED_OCCAM = 0.005, 1.5
_STRATUM_COUNT, _DRAWS_PER_STRATUM = 12, 6  # Of `draw_briefly`.
_MAX_LOOP_INFLATION = 1.2  # That of a sample of 20.


@dataclass(frozen=True, eq=False)
class FieldPosterior:
    """The solved components of a fit. Their densities are per `unit` of x."""

    grid: Grid
    unit: float
    extent: tuple[float, float]  # The range of the data.
    tail_scales: tuple[float, float]  # See `DataGeometry`.
    size: float
    solver: Solver
    components: Components
    log_constant: float  # The part of the log likelihood that all components share.
    min_occam: float = -math.inf  # Components with a smaller Occam term get no weight.
    uses_default_models: bool = False  # False if the user fixed a part of the model.
    calibration: Calibration = UNCALIBRATED
    # Of weighted rows. The likelihood then includes an exposure: see `weighting.py`.
    design_effects: DesignEffects | None = None
    # Formats 1 to 3 multiplied the band's normal score by this, and not the draws.
    band_score_factor: float = 1.0

    @cached_property
    def log_joints(self) -> Array:
        """The log of prior times evidence for each component, in the data's units."""
        return self.components.log_weights + self.log_constant

    @property
    def log_evidence(self) -> float:
        return compute_log_evidence(self.log_joints)

    @property
    def quadrature(self) -> Quadrature:
        """That of the grid, without any exposure."""
        if self.design_effects is None:
            return self.solver.likelihood.quadrature
        return build_quadrature(self.grid, self.unit)

    @cached_property
    def average(self) -> ModelAverage:
        """The posterior weights, which give the estimate."""
        return self._compute_average(UNCALIBRATED)

    @cached_property
    def calibrated_average(self) -> ModelAverage:
        """The weights of the band and the draws."""
        return self._compute_average(self.calibration)

    def get_components(self, average: ModelAverage) -> list[Component]:
        return [self.components[index] for index in average.indices.tolist()]

    @cached_property
    def curve(self) -> Density:
        """The weighted mean of the modes, with the contamination component."""
        return create_density(self.build_tilted_curve(0.0), self.grid.periodic)

    @cached_property
    def mean_log_density(self) -> Array:
        """The log of the weighted mean of the modes, at the centres."""
        return compute_log_mean(self._modes, self.average.weights)

    def build_tilted_curve(self, tilt: Array | float) -> Curve:
        """Return `curve`, with `tilt` added to the log of every mode."""
        grid, logs, weights = self.grid, self._modes + tilt, self.average.weights
        if any(grid.tails.tolist()):
            outliers = self.compute_log_contamination(grid.knots) + math.log(self.unit)
            logs = np.concatenate((logs, outliers[None]))
            weights = np.concatenate((weights, [1.0]))
        knots, logs = grid.build_curve(logs)
        # The largest error in a span's mass, which is far below the sampling error.
        tolerance = 5e-4 / max(self.size, 1e3) ** 0.5
        knots, mean = mix_curves(
            knots, np.ascontiguousarray(logs), weights, self.unit, tolerance
        )
        require_finite(mean, "log densities")
        return Curve(knots, mean, grid.tails)

    def compute_log_contamination(self, x: Array) -> Array:
        """Return the log density of the contamination component, times its weight."""
        return evaluate_contamination(x, self.extent, self.tail_scales, self.size)

    def compute_log_band(self, tail_probability: float) -> Array | None:
        """Return the quantiles of the draws' logs at the centres, as (2, G).

        They come from the one-loop expansion, which is far faster than sampling.
        Returns None where the posterior is too skewed for that.
        """
        if self._fluctuations is None:
            return None
        z, (shifts, sds) = -NormalDist().inv_cdf(tail_probability), self._fluctuations
        # The Cornish-Fisher term, with the skewness of a log-gamma of the same shift.
        means = np.add(
            self._get_modes(self.calibrated_average).T,
            shifts * (1 + (z * z - 1) / 3),
            order="C",
        )
        weights = self.calibrated_average.weights
        band = np.array(
            [compute_mixture_quantiles(weights, means, sds, end) for end in (-z, z)]
        )
        band -= math.log(self.unit)
        band[1] = np.minimum(band[1], self._compute_log_gap_limit(tail_probability))
        return band

    def draw(self, size: int, rng: np.random.Generator) -> Draws:
        """Return draws of the density from the calibrated posterior."""
        indices = self.calibrated_average.sample_indices(size, rng)
        logs, ells = np.empty((size, self.grid.cells)), np.empty(size)
        for index in track_progress(np.unique(indices), "drawing"):
            count = int(np.count_nonzero(indices == index))
            component = self.components[index]
            logs[indices == index] = self._draw_component(component, count, rng)
            ells[indices == index] = component.ell
        return Draws(self.grid, logs - math.log(self.unit), ells)

    def draw_briefly(self, rng: np.random.Generator) -> Draws:
        """Return a few correlated draws, from even quantiles of the weights."""
        levels = (np.arange(_STRATUM_COUNT) + 0.5) / _STRATUM_COUNT
        positions = np.searchsorted(self.average.weights.cumsum(), levels)
        logs = np.vstack(
            [
                self._draw_component(
                    self.components[index],
                    int(count) * _DRAWS_PER_STRATUM,
                    rng,
                    brief=True,
                )
                for index, count in zip(
                    *np.unique_counts(self.average.indices[positions]), strict=True
                )
            ]
        )
        return Draws(self.grid, logs - math.log(self.unit), np.full(len(logs), np.nan))

    def get_solver(self, component: Component) -> Solver:
        return self.solver

    def normalise(self, log_densities: Array) -> Array:
        """Shift each row in place to area 1, with no exposure, and return them."""
        quadrature = self.quadrature
        for row in log_densities:
            normalise(quadrature, row)
        return log_densities

    def build_target(self, component: Component) -> Target:
        """Return a component's exact posterior, for the slice sampler."""
        likelihood, mode = self.solver.likelihood, component.log_density
        expansion = expand_likelihood(likelihood, mode.copy())
        # At the mode, the gradient of the prior cancels that of the likelihood.
        return Target(likelihood, mode, expansion.expected - expansion.observed)

    def _compute_average(self, calibration: Calibration) -> ModelAverage:
        log_joints, occam_terms = self.log_joints, self.components.occam_terms
        if self.min_occam > -math.inf:
            is_allowed = occam_terms >= min(self.min_occam, occam_terms.max())
            log_joints = np.where(is_allowed, log_joints, -np.inf)
        return average_models(log_joints, calibration, occam_terms)

    def _draw_component(
        self,
        component: Component,
        count: int,
        rng: np.random.Generator,
        brief: bool = False,
    ) -> Array:
        mode, widths = component.log_density, self.grid.widths / self.unit
        model = component.model
        design = self.design_effects if self.calibration != UNCALIBRATED else None
        if design is not None:
            model = free_exposure(design, model, self.grid)
        propose = self.solver.create_proposer(
            model, component.log_prior_variance, mode, rng
        )
        target = self.build_target(component)
        if brief:
            logs = sample_briefly(target, propose, count, rng)
        else:
            logs = sample_log_densities(target, widths, propose, count, rng)
        logs = mode + self.calibration.inflate(logs - mode)
        if design is not None and design.inflations is not None:
            logs = inflate_cdfs(logs, mode, widths, design.inflations)
        return self.normalise(logs)

    def _compute_log_gap_limit(self, tail_probability: float) -> Array:
        """Return the log density above which a gap in the data would not be empty.

        A Gaussian approximation cannot see that limit.
        """
        x, counts = self.grid.centers, self.solver.likelihood.counts
        period = self.grid.length if self.grid.periodic else np.inf
        occupied = x[counts > 0]
        occupied = np.r_[occupied[-1] - period, occupied, occupied[0] + period]
        following = np.searchsorted(occupied, x)
        gaps = np.minimum(occupied[following] - x, x - occupied[following - 1])
        with np.errstate(divide="ignore"):
            return math.log(-math.log(tail_probability) / counts.sum()) - np.log(gaps)

    @cached_property
    def _modes(self) -> Array:
        return self._get_modes(self.average)

    def _get_modes(self, average: ModelAverage) -> Array:
        modes = self.components.log_densities[average.indices]
        for model_index, offset in self._smoothing_offsets.items():
            modes[self.components.model_indices[average.indices] == model_index] += (
                offset
            )
        return modes if self.design_effects is None else self.normalise(modes)

    @cached_property
    def _smoothing_offsets(self) -> dict[int, Array]:
        """By the index of each rough order-1 model, its smoothed mode less its mode."""
        likelihood, components = self.solver.likelihood, self.components
        if not self.uses_default_models or likelihood.rows is not None:
            return {}
        indices, weights = self.average
        heaviest = {
            components.model_indices.item(index): index
            for weight, index in sorted(
                zip(weights.tolist(), indices.tolist(), strict=True)
            )
            if weight >= _MIN_SMOOTHED_WEIGHT
            and components.occam_terms.item(index) > _MIN_SMOOTHED_OCCAM
        }
        offsets = {}
        for model_index, index in heaviest.items():
            if components.orders[model_index] > 1:
                continue
            model = components.models[model_index]
            if not np.count_nonzero(model.prior.extra_variance):
                offsets[model_index] = compute_smoothing_offset(
                    model.prior,
                    components.log_prior_variances[index],
                    likelihood.quadrature,
                    likelihood.counts,
                    model.log_base,
                    components.log_densities[index],
                )
        return offsets

    @cached_property
    def _fluctuations(self) -> tuple[Array, Array] | None:
        """The calibrated shift and sd of the log density, each (G, components)."""
        # They would be relative to the exposure, or too large for a one-loop expansion.
        if self.design_effects or self.calibration.sd_inflation > _MAX_LOOP_INFLATION:
            return None
        moments = [
            self.solver.compute_fluctuations(
                c.model, c.log_prior_variance, c.log_density
            )
            for c in self.get_components(self.calibrated_average)
        ]
        if moments[0] is None:
            return None
        shifts, variances = np.transpose(np.array(moments), (1, 2, 0))
        inflate = self.calibration.inflate
        # Normalisation makes the shift proportional to the variance.
        return inflate(inflate(shifts)), inflate(np.sqrt(variances, order="C"))
