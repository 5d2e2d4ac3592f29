"""The prior of one grid and order, in the forms that Ops and preconditioners need."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pmfield.core.grid import Grid
from pmfield.core.prior import LOG_MEDIAN, LOG_SD, build_paper_prior
from pmfield.kernels.compile import Array
from pmfield.kernels.field.chain import (
    Chain,
    Factor,
    allocate_factor,
    compute_log_determinant,
    compute_log_normaliser,
    factorise,
)
from pmfield.kernels.field.prior import Prior, build_chain
from pmfield.kernels.pymc.lattice import compute_log_variance, pack_layout
from pmfield.kernels.pymc.preconditioner import Preconditioner, pack_preconditioners
from pmfield.pymc import ops

GRID_SPACING = 2.0  # Between the log variances at which a preconditioner is tabulated.
# That grid spans this many standard deviations of the hyperprior on each side. It goes
# further up, because data that allow a spike leave the posterior with that tail.
_CENTRAL_SDS, _UPPER_SDS = 3.0, 5.5


@dataclass(frozen=True)
class Lattice:
    """A `log_variance` is (2 order - 1) log(L / ell). A higher one is rougher."""

    grid: Grid
    order: int = 1

    def compute_log_variance(self, ell: float) -> float:
        return compute_log_variance(self.layout, ell)[0]

    def compute_ell(self, log_variance: Any) -> Any:
        return self.grid.length * np.exp(-log_variance / (2 * self.order - 1))

    def build_chain(self, log_variance: float) -> Chain:
        return build_chain(self.prior, log_variance)

    def factorise(self, log_variance: float, weights: Array) -> tuple[Chain, Factor]:
        """Return the prior precision K, and the factor of K + diag(weights)."""
        chain = self.build_chain(log_variance)
        factor = allocate_factor(chain)
        factorise(chain, weights, factor)
        return chain, factor

    @cached_property
    def prior(self) -> Prior:
        return build_paper_prior(self.grid, self.order, self.grid.length)

    @cached_property
    def cell_fractions(self) -> Array:
        """The cells' masses under a flat field."""
        return self.grid.widths / self.grid.length

    @cached_property
    def hyperprior(self) -> tuple[float, float]:
        """The mean and sd of the log variance under `SmoothnessScale`."""
        power = 2 * self.order - 1
        return -power * LOG_MEDIAN, power * LOG_SD

    def compute_log_hyperprior(self, log_variances: Array) -> Array:
        mean, sd = self.hyperprior
        return -0.5 * ((log_variances - mean) / sd) ** 2

    @cached_property
    def log_variance_grid(self) -> Array:
        mean, sd = self.hyperprior
        return mean + np.arange(-_CENTRAL_SDS * sd, _UPPER_SDS * sd, GRID_SPACING)

    def trim_upper_tail(self, log_variances: Array) -> Array:
        """Drop those above the hyperprior's central range, but keep at least one."""
        mean, sd = self.hyperprior
        count = np.searchsorted(log_variances, mean + _CENTRAL_SDS * sd)
        return log_variances[: max(count, 1)]

    @cached_property
    def layout(self) -> Array:
        """The grid and the prior as the kernels read them."""
        grid, prior = self.grid, self.prior
        # The solver gives log(G det H / pdet K). If the weights dominate K, det H is
        # their product.
        weight = 1e20 * prior.steps.min() ** (1 - 2 * self.order)
        chain, factor = self.factorise(0.0, np.full(grid.cells, weight))
        log_normaliser = compute_log_normaliser(chain) if grid.periodic else 0.0
        log_determinant = np.log(grid.cells) + grid.cells * np.log(weight)
        log_determinant += log_normaliser - compute_log_determinant(factor)
        return pack_layout(prior, grid.length, self.cell_fractions, log_determinant)

    @cached_property
    def prior_preconditioner(self) -> Preconditioner:
        """It whitens the prior. Its one site only fixes the field's constant."""
        sites = np.eye(1, 2 * self.grid.cells)
        return Preconditioner(
            0.0, GRID_SPACING, -1, 0.0, sites, *[np.empty((0, 0))] * 9
        )

    def draw_prior(self, ell: Any, size: Any, rng: Any) -> tuple[Any, TensorVariable]:
        """Return the next generator, and fields in a batch of the shape `size`."""
        shape = (*size, self.grid.cells - 1)
        rng, z = pt.random.normal(
            size=shape, rng=rng, dtype="float64", return_next_rng=True
        )
        table = pack_preconditioners([self.prior_preconditioner])
        outputs = ops.unwhiten(
            self.layout, table, broadcast_ell(ell, z), np.empty(0), z
        )
        return rng, outputs[0]


def broadcast_ell(ell: TensorVariable, rows: TensorVariable) -> TensorVariable:
    """Return one ell for each row of a batch, or a scalar ell unchanged."""
    return pt.broadcast_to(ell, tuple(rows.shape)[:-1]) if ell.ndim else ell
