"""A piecewise density convolved with Gaussian noise.

Each piece keeps its exact mass, and is given a linear slope in place of its exponential
one. It is then a mixture of a falling and a rising triangle, whose convolutions with a
Gaussian are known. They depend on the data alone, so for constant data the likelihood
is one fixed matrix times the triangles' masses.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pmfield.kernels.compile import Array
from pmfield.kernels.density.curve import TAIL_POWER
from pmfield.pymc import ops
from pmfield.pymc.piecewise import PiecewiseDensity
from pmfield.pymc.scalar_distribution import draw_uniform

# A tail is cut into pieces at these values of 1 + distance / scale.
_TAIL_KNOTS = np.exp(np.linspace(0, 2, 25) ** 2)
_PERIOD_OFFSETS = np.arange(-2, 3)  # Noise is at most a third of the period.
_MAX_SCORE = 50  # The normal tail underflows before this.
# In a piece narrower than this many noise sds, differences suffer from cancellation.
_MIN_WIDTH = 1e-4


@dataclass(frozen=True)
class ConvolvedDensity:
    """`masses` is (rows, 2 P): the falling triangles of P pieces, then the rising."""

    knots: Array
    masses: TensorVariable
    periodic: bool

    @classmethod
    def from_pieces(cls, pieces: PiecewiseDensity, periodic: bool) -> Self:
        inner = ops.triangle_masses(np.diff(pieces.knots), pieces.left, pieces.right)
        knots, falling, rising = [pieces.knots], inner[:1], inner[1:]
        survival = _TAIL_KNOTS ** (1 - TAIL_POWER)
        tail_fractions = -np.diff(np.r_[survival[:-1], 0.0])
        outer = tail_fractions / (
            1 + (_TAIL_KNOTS[1:] / _TAIL_KNOTS[:-1]) ** TAIL_POWER
        )
        below, above = (mass[:, None] for mass in pieces.tail_masses())
        if scale := pieces.tails[0]:
            knots.insert(0, pieces.knots[0] - scale * (_TAIL_KNOTS[:0:-1] - 1))
            falling.insert(0, below * outer[::-1])
            rising.insert(0, below * (tail_fractions - outer)[::-1])
        if scale := pieces.tails[1]:
            knots.append(pieces.knots[-1] + scale * (_TAIL_KNOTS[1:] - 1))
            falling.append(above * (tail_fractions - outer))
            rising.append(above * outer)
        masses = pt.concatenate([*falling, *rising], axis=1)
        return cls(np.concatenate(knots), masses, periodic)

    def density(self, row: Any, u: Any, noise: Any) -> TensorVariable:
        matrix = sum(
            self._convolve_triangles(u + offset, noise, "density")
            for offset in self._period_offsets
        )
        return self.sum_triangles(row, matrix) / noise

    def interval_mass(
        self, row: Any, lower: Any, upper: Any, noise: Any
    ) -> TensorVariable:
        """The probability of a noisy value between two ends, which may be infinite."""
        return self.sum_triangles(
            row, self._triangle_interval_masses(lower, upper, noise)
        )

    def draw_truncated(
        self, rng: Any, row: Any, lower: Any, upper: Any, noise: Any, shape: Any
    ) -> tuple[Any, TensorVariable]:
        """Return the next generator, and noisy values truncated to [lower, upper].

        The latent value's piece is drawn exactly. Within it, the value is drawn
        uniformly from the part that is within one noise sd of the interval.
        """
        cumulative = pt.cumsum(
            self.masses[row] * self._triangle_interval_masses(lower, upper, noise),
            axis=-1,
        )
        rng, uniforms = draw_uniform(rng, (3, *shape))
        u_piece, u_position, u_noise = (uniforms[k] for k in range(3))
        chosen = (cumulative < u_piece[..., None] * cumulative[..., -1:]).sum(axis=-1)
        piece = chosen % (self.knots.size - 1)
        start, end = (pt.constant(x)[piece] for x in (self.knots[:-1], self.knots[1:]))
        start, end = (pt.clip(x, start, end) for x in (lower - noise, upper + noise))
        latent = start + u_position * (end - start)
        # Work in the smaller tail of the noise, which avoids cancellation.
        sign = pt.switch(lower > latent, -1.0, 1.0)
        near, far = (_normal_sf(sign * (latent - x) / noise) for x in (lower, upper))
        score = pm.math.probit(near + u_noise * (far - near))
        return rng, pt.clip(latent + sign * noise * score, lower, upper)

    @property
    def _period_offsets(self) -> Array:
        return _PERIOD_OFFSETS.astype(float) if self.periodic else np.zeros(1)

    def _triangle_interval_masses(
        self, lower: Any, upper: Any, noise: Any
    ) -> TensorVariable:
        """Each triangle's probability, as a difference of its two smaller tails."""
        midpoints = np.tile(self.knots[:-1] + np.diff(self.knots) / 2, 2)
        total = 0.0
        finite_range = (
            self.knots[0] - _MAX_SCORE * noise,
            self.knots[-1] + _MAX_SCORE * noise,
        )
        for offset in self._period_offsets:
            ends = [pt.clip(end + offset, *finite_range) for end in (lower, upper)]
            near, far = (self._convolve_triangles(end, noise, "tail") for end in ends)
            is_below_lower, is_below_upper = (
                end[..., None] > midpoints for end in ends
            )
            total += pt.switch(
                is_below_upper,
                pt.switch(is_below_lower, near - far, 1 - near - far),
                far - near,
            )
        return pt.maximum(total, 0.0)

    def _convolve_triangles(self, u: Any, noise: Any, kind: str) -> TensorVariable:
        """For each triangle, the mean of the normal density or of its tail beyond u."""
        scores = (self.knots - u[..., None]) / noise[..., None]
        start, end = scores[..., :-1], scores[..., 1:]
        # Mirror the pieces that lie below u, which avoids cancellation.
        is_above = start + end >= 0
        near, far = pt.switch(is_above, start, -end), pt.switch(is_above, end, -start)
        width = far - near
        integral_order = int(kind == "tail")
        (near_1, near_2), (far_1, far_2) = (
            _integrate_normal_tail(x)[integral_order : integral_order + 2]
            for x in (near, far)
        )
        mean = (near_1 - far_1) / width
        outer = 2 * ((near_2 - far_2) / width - far_1) / width
        midpoint = (near + far) / 2
        at_midpoint = _normal_sf(midpoint) if integral_order else _normal_pdf(midpoint)
        outer = pt.switch(
            width > _MIN_WIDTH, pt.clip(outer, 0, 2 * abs(mean)), at_midpoint
        )
        inner = pt.switch(width > _MIN_WIDTH, 2 * abs(mean) - outer, at_midpoint)
        sides = pt.switch(is_above, inner, outer), pt.switch(is_above, outer, inner)
        return pt.concatenate(sides, axis=-1)

    def sum_triangles(self, row: Any, matrix: Any) -> TensorVariable:
        if self.masses.type.shape[0] == 1:
            return pt.dot(matrix, self.masses[0])
        return (matrix * self.masses[row]).sum(axis=-1)


def _normal_pdf(t: Any) -> TensorVariable:
    return pt.exp(-0.5 * t**2) / np.sqrt(2 * np.pi)


def _normal_sf(t: Any) -> TensorVariable:
    return 0.5 * pt.erfc(t / np.sqrt(2))


def _integrate_normal_tail(t: Any) -> list[TensorVariable]:
    """The first three repeated integrals of the normal density, from t to infinity."""
    first = _normal_sf(t)
    second = _normal_pdf(t) - t * first
    return [first, second, (first - t * second) / 2]
