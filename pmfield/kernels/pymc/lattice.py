"""A grid and its prior packed into one array, and the prior's density on that grid.

PyTensor passes only arrays, so every kernel behind an Op takes flat arrays of floats
and fills the last of them. The `layout` is a header of eight numbers (see
`pack_layout`), then G steps, G extra variances, and each cell's fraction of the grid's
length.

K is the prior's precision matrix. `log_variance` is the log of the prior's variance
relative to that at ell = L. `x_grad` is the gradient of the final output in `x`.
"""

import numpy as np

from pmfield.kernels.compile import Array, kernel
from pmfield.kernels.field.chain import Chain, compute_log_normaliser, compute_roughness
from pmfield.kernels.field.prior import Prior, build_chain
from pmfield.kernels.vector import add_scaled, assign, dot, exponentiate, sum_values

_HEADER_SIZE = 8
# Beyond this, in either direction, the prior's variance is effectively 0 or infinite.
_MAX_LOG_VARIANCE = 120.0
# A central difference in the log variance with this step has about nine digits.
LOG_VARIANCE_STEP = 1e-4
_NORMALISATION_TOLERANCE = 1e-4  # In the log of the area. It admits single precision.


def pack_layout(
    prior: Prior, length: float, cell_fractions: Array, log_determinant: float
) -> Array:
    """Return the layout. `log_determinant` is the constant term of log pdet K."""
    anchor = prior.anchor, prior.slope_variance, prior.curvature_variance
    header = (
        prior.order,
        prior.periodic,
        *anchor,
        prior.anchor_variance_factor,
        length,
        log_determinant,
    )
    return np.concatenate([header, prior.steps, prior.extra_variance, cell_fractions])


@kernel
def get_cell_count(layout: Array) -> int:
    return (layout.size - _HEADER_SIZE) // 3


@kernel
def get_cell_fractions(layout: Array) -> Array:
    return layout[layout.size - get_cell_count(layout) :]


@kernel
def unpack_prior(layout: Array) -> Prior:
    cells = get_cell_count(layout)
    rows = layout[_HEADER_SIZE:]
    order = int(layout[0])
    periodic = layout[1] > 0
    steps, extra_variance = rows[:cells], rows[cells : 2 * cells]
    return Prior(
        order,
        periodic,
        steps,
        extra_variance,
        layout[2],
        layout[3],
        layout[4],
        layout[5],
    )


@kernel
def compute_log_variance(layout: Array, ell: float) -> tuple[float, float]:
    """Return (2 order - 1) log(L / ell), and its derivative in ell."""
    power = 2 * layout[0] - 1
    log_variance = power * np.log(layout[6] / ell)
    if abs(log_variance) > _MAX_LOG_VARIANCE:
        return np.sign(log_variance) * _MAX_LOG_VARIANCE, 0.0
    return log_variance, -power / ell


@kernel
def require_shape(is_valid: bool) -> None:
    """Kernels do not check their indices, so their callers check the sizes."""
    if not is_valid:
        raise ValueError("An array does not have the shape that its grid calls for.")


@kernel
def count_rows(values: Array, width: int) -> int:
    """Return the number of rows of this `width` in a flat array."""
    require_shape(values.size % width == 0)
    return values.size // width


@kernel
def normalise_field(field: Array, cell_fractions: Array) -> Array:
    """Shift `field` in place until the cells' masses sum to 1, and return them."""
    minimum = field[0]
    masses = np.empty(field.size)
    for i in range(field.size):
        minimum = min(minimum, field[i])
    for i in range(field.size):
        masses[i] = minimum - field[i]
    exponentiate(masses)
    area = dot(masses, cell_fractions)
    shift = np.log(area)
    inverse = 1 / area
    for i in range(field.size):
        field[i] = (field[i] - minimum) + shift
        masses[i] *= cell_fractions[i] * inverse
    return masses


@kernel
def compute_log_pseudo_determinant(
    layout: Array, chain: Chain, log_variance: float
) -> float:
    """Return log pdet K, the log of the product of the prior's non-zero precisions.

    If the prior has an `extra_variance`, the result is correct up to a constant.
    """
    cells = get_cell_count(layout)
    if chain.periodic:
        return layout[7] - (cells - 1) * log_variance
    log_determinant = (
        layout[7] - (cells - chain.order) * log_variance + compute_log_normaliser(chain)
    )
    for i in range(cells - chain.order):
        # The variance at a jump or a kink does not depend on `log_variance`.
        if layout[_HEADER_SIZE + cells + i] > 0:
            log_determinant += log_variance + np.log(chain.innovation_precision[i])
    return log_determinant


@kernel
def compute_log_prior_at_zero(
    layout: Array, chain: Chain, log_variance: float
) -> float:
    """Return the prior's log density at a flat field."""
    mode_count = get_cell_count(layout) - 1
    return 0.5 * (
        compute_log_pseudo_determinant(layout, chain, log_variance)
        - mode_count * np.log(2 * np.pi)
    )


@kernel
def build_path(prior: Prior, chain: Chain, field: Array) -> Array:
    """Return (2, G): `field`, and its innovations (its highest differences)."""
    cells = field.size
    path = np.empty((2, cells))
    assign(path[0], field)
    assign(path[1], field)
    differences = path[1]
    for k in range(prior.order):
        first = differences[0]
        for i in range(cells):
            differences[i] = (
                differences[i + 1] if i + 1 < cells else first
            ) - differences[i]
            if k + 1 < prior.order:
                differences[i] /= chain.steps[k, i]
    if not prior.periodic:
        differences[cells - prior.order :].fill(0.0)
    return path


@kernel
def apply_precision(chain: Chain, path: Array) -> Array:
    """Return K @ field, by applying the transpose of `build_path`."""
    cells = path.shape[1]
    product = np.empty(cells)
    for i in range(cells):
        product[i] = chain.innovation_precision[i] * path[1, i]
    for k in range(chain.order - 1, -1, -1):
        for i in range(cells if k + 1 < chain.order else 0):
            product[i] /= chain.steps[k, i]
        last = product[cells - 1]
        for i in range(cells - 1, -1, -1):
            product[i] = (product[i - 1] if i else last) - product[i]
    # The prior on the slope and curvature involves four cells at `anchor_index`.
    unit_path = np.zeros((2, cells))
    for i in range(max(chain.anchor_index, 0), min(chain.anchor_index + 4, cells)):
        unit_path[0, i] = 1.0
        product[i] += compute_roughness(chain, path, unit_path)
        unit_path[0, i] = 0.0
    return product


@kernel
def _compute_log_prior(
    layout: Array, log_variance: float, field: Array
) -> tuple[float, Array]:
    """Return the log density of one field, and K @ field."""
    prior = unpack_prior(layout)
    chain = build_chain(prior, log_variance)
    path = build_path(prior, chain, field)
    penalty = 0.5 * compute_roughness(chain, path, path)
    return compute_log_prior_at_zero(
        layout, chain, log_variance
    ) - penalty, apply_precision(chain, path)


@kernel
def compute_log_prior(layout: Array, ells: Array, fields: Array, logps: Array) -> None:
    """The prior's log density at each field, or -inf if that is not normalised."""
    cells = get_cell_count(layout)
    require_shape(fields.size == logps.size * cells and ells.size == logps.size)
    for row in range(logps.size):
        field = fields[row * cells : (row + 1) * cells]
        shifted = field.copy()
        normalise_field(shifted, get_cell_fractions(layout))
        logps[row] = _compute_log_prior(
            layout, compute_log_variance(layout, ells[row])[0], field
        )[0]
        total_shift = sum_values(shifted) - sum_values(field)
        if not abs(total_shift) < _NORMALISATION_TOLERANCE * cells:
            logps[row] = -np.inf


@kernel
def pull_back_log_prior(
    layout: Array,
    ells: Array,
    fields: Array,
    logps_grad: Array,
    ells_grad: Array,
    fields_grad: Array,
) -> None:
    cells = get_cell_count(layout)
    require_shape(
        fields.size == logps_grad.size * cells and ells.size == logps_grad.size
    )
    for row in range(ells.size):
        field, field_grad = fields[row * cells :][:cells], fields_grad[row * cells :]
        log_variance, slope = compute_log_variance(layout, ells[row])
        for step in (-LOG_VARIANCE_STEP, LOG_VARIANCE_STEP):
            logp, product = _compute_log_prior(layout, log_variance + step, field)
            ells_grad[row] += logps_grad[row] * slope * logp / (2 * step)
            add_scaled(field_grad[:cells], -0.5 * logps_grad[row], product)
