"""The pmfield model, and the alternatives that a PyMC user could write by hand.

For a fair comparison the alternatives observe counts, not points, so that the cost of
their gradients is also independent of N.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from numpy.typing import NDArray
from pymc.distributions.transforms import log
from pytensor.tensor import TensorVariable

import pmfield as pmf
from comparisons.sampling.cases import FieldFactory, add_whitened_field

# The prior on the k-th derivative, at the centre of [0, 1], has an sd of this ** k.
DERIVATIVE_SD = 10.0
BASIS_FUNCTION_COUNT = 32


def build_pmfield_model(x: NDArray, grid: pmf.Grid, order: int) -> pm.Model:
    with pm.Model() as model:
        pmf.FieldDensity("x", add_whitened_field("phi", grid, order), grid, observed=x)
    return model


def add_centered_field(
    name: str, grid: pmf.Grid, order: int, size: int | None = None
) -> Any:
    """The same prior, with the field itself as the coordinates."""
    zero_sum = pm.distributions.transforms.ZeroSumTransform([-1])
    field = pm.Flat(
        f"{name}_raw", shape=_make_shape(size, grid.cells), transform=zero_sum
    )
    increments = pm.Normal.dist(0, _add_increment_sd(name, grid, order))
    pm.Potential(f"{name}_steps", pm.logp(increments, pt.diff(field, order)))
    for k in range(1, order):
        middle = pt.diff(field, k)[..., (grid.cells - k) // 2] * grid.cells**k
        pm.Potential(
            f"{name}_anchor{k}", pm.logp(pm.Normal.dist(0, DERIVATIVE_SD**k), middle)
        )
    return _add_normalized_field(name, field)


def add_non_centered_field(
    name: str, grid: pmf.Grid, order: int, size: int | None = None
) -> Any:
    """The same prior, as cumulative sums of standard normal increments."""
    z = pm.Normal(f"{name}_z", shape=_make_shape(size, grid.cells - order))
    increments = _add_increment_sd(name, grid, order) * z
    for k in range(order - 1, 0, -1):
        increments = _accumulate(increments)
        middle = (
            pm.Normal(f"{name}_anchor{k}", 0, DERIVATIVE_SD**k, shape=_make_shape(size))
            / grid.cells**k
        )
        increments += (middle - increments[..., (grid.cells - k) // 2])[..., None]
    return _add_normalized_field(name, _accumulate(increments))


def build_counts_model(
    add_field: FieldFactory, x: NDArray, grid: pmf.Grid, order: int
) -> pm.Model:
    """A hand-written field, with the likelihood of the counts."""
    with pm.Model() as model:
        phi = add_field("phi", grid, order)
        pm.Potential("likelihood", -pt.sum(pm.Data("counts", grid.counts(x)) * phi))
    return model


def add_hsgp_field(name: str, grid: pmf.Grid, order: int) -> Any:
    """A Matern 3/2 process in a sine basis. It is used for both orders."""
    shape = pm.gp.cov.Matern32(1, ls=_add_length_scale(name, grid))
    covariance = pm.HalfNormal("amplitude", 3) ** 2 * shape
    process = pm.gp.HSGP(m=[BASIS_FUNCTION_COUNT], c=1.5, cov_func=covariance)
    return _add_normalized_field(name, process.prior("field", X=grid.centers[:, None]))


def _add_length_scale(name: str, grid: pmf.Grid) -> TensorVariable:
    """The default hyperprior, in the usual coordinate."""
    return pmf.SmoothnessScale(f"ell_{name}", grid=grid, default_transform=log)


def _add_increment_sd(name: str, grid: pmf.Grid, order: int) -> TensorVariable:
    return (grid.width / _add_length_scale(name, grid)) ** (order - 0.5)


def _make_shape(size: int | None, *last: int) -> tuple[int, ...]:
    return last if size is None else (size, *last)


def _accumulate(increments: TensorVariable) -> TensorVariable:
    return pt.concatenate(
        [pt.zeros_like(increments[..., :1]), pt.cumsum(increments, -1)], -1
    )


def _add_normalized_field(name: str, field: TensorVariable) -> Any:
    log_masses = pt.special.log_softmax(-field, axis=-1)
    return pm.Deterministic(name, -log_masses - pt.log(field.shape[-1]))


FIELDS: dict[str, FieldFactory] = {
    "pmfield": add_whitened_field,
    "centred": add_centered_field,
    "non-centred": add_non_centered_field,
}
MODELS: dict[str, Callable[..., pm.Model]] = {
    "pmfield": build_pmfield_model,
    "centred": partial(build_counts_model, add_centered_field),
    "non-centred": partial(build_counts_model, add_non_centered_field),
    "HSGP": partial(build_counts_model, add_hsgp_field),
}
