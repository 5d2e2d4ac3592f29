"""The log posterior of one of a fit's models, and its gradient, for NUTS.

A point holds the logit of the log variance within its range, the noise of the base, and
the whitened field. Importing this module loads or compiles the kernels that it calls.
"""

from typing import NamedTuple

import numpy as np

from pmfield.kernels.compile import Array, inlined, kernel
from pmfield.kernels.pymc.fitted_likelihood import compute_fitted_likelihood
from pmfield.kernels.pymc.linking import link_by_address
from pmfield.kernels.pymc.whitening import pull_back_unwhiten, unwhiten
from pmfield.kernels.vector import add_scaled, dot

_compute_likelihood = link_by_address(compute_fitted_likelihood)
_unwhiten = link_by_address(unwhiten)
_pull_back_unwhiten = link_by_address(pull_back_unwhiten)


class WhitenedBase(NamedTuple):
    """A base whose P parameters have unit prior variance, and their Gaussian given phi.

    A rough field can replace the base, so the data determine only their sum. The
    parameters are therefore regression @ phi + root @ noise, and NUTS samples that
    noise.
    """

    log_base: Array  # (G,)
    scores: Array  # (P, G): the gradient of `log_base`.
    prior_mean: Array  # (P,)
    regression: Array  # (P, G)
    root: Array  # (P, P)


class ModelPosterior(NamedTuple):
    """Everything that does not depend on the point."""

    likelihood: Array  # From `pack_likelihood`.
    base: WhitenedBase
    layout: Array  # The lattice and the preconditioner, as `unwhiten` reads them.
    table: Array
    log_variances: Array  # Increasing. With only one, the logit has no effect.
    log_priors: Array  # At `log_variances`, and linear between them.
    length: float  # ell = length exp(-log_variance / ell_power)
    ell_power: float


@inlined
def _map_logit(model: ModelPosterior, logit: float) -> tuple[float, ...]:
    """Return the log variance and the logit's log prior, each with its slope."""
    nodes, log_priors = model.log_variances, model.log_priors
    fraction = 1 / (1 + np.exp(-logit))
    log_variance = nodes[0] + fraction * (nodes[-1] - nodes[0])
    slope = fraction * (1 - fraction) * (nodes[-1] - nodes[0])
    log_prior, log_prior_slope = np.log(fraction * (1 - fraction)), 1 - 2 * fraction
    for k in range(1, nodes.size):
        if log_variance <= nodes[k] or k == nodes.size - 1:
            rate = (log_priors[k] - log_priors[k - 1]) / (nodes[k] - nodes[k - 1])
            log_prior += log_priors[k] + rate * (log_variance - nodes[k])
            log_prior_slope += rate * slope
            break
    return log_variance, slope, log_prior, log_prior_slope


@kernel
def evaluate_posterior(
    model: ModelPosterior, point: Array
) -> tuple[float, Array, float, Array]:
    """Return the log posterior, its gradient, the log variance and the log density."""
    base = model.base
    field_start, cell_count = 1 + len(base.root), base.log_base.size
    noise, z = point[1:field_start], point[field_start:]
    log_variance, slope, value, logit_grad = _map_logit(model, point[0])
    ell = np.zeros(1)
    ell[0] = model.length * np.exp(-log_variance / model.ell_power)
    inputs = model.layout, model.table, ell, noise, z
    field, terms = np.zeros(cell_count), np.zeros(3)
    _unwhiten((*inputs, field, terms[:1], terms[1:2]))

    logs, deviations = base.log_base.copy(), np.zeros(noise.size)
    add_scaled(logs, -1.0, field)
    for k in range(noise.size):
        parameter = dot(base.regression[k], field) + dot(base.root[k], noise)
        add_scaled(logs, parameter, base.scores[k])
        deviations[k] = parameter - base.prior_mean[k]
    logs_grad, log_density = np.zeros(cell_count), np.zeros(cell_count)
    _compute_likelihood((model.likelihood, logs, terms[2:], logs_grad, log_density))
    value += terms[0] + terms[1] + terms[2] - dot(deviations, deviations) / 2

    field_grad, direct_noise_grad = np.zeros(cell_count), np.zeros(noise.size)
    add_scaled(field_grad, -1.0, logs_grad)
    for k in range(noise.size):
        parameter_grad = dot(base.scores[k], logs_grad) - deviations[k]
        add_scaled(field_grad, parameter_grad, base.regression[k])
        add_scaled(direct_noise_grad, parameter_grad, base.root[k])
    gradient, one = np.zeros(point.size), np.ones(1)
    outputs = gradient[:1], gradient[1:field_start], gradient[field_start:]
    _pull_back_unwhiten((*inputs, field, field_grad, one, one, *outputs))
    add_scaled(outputs[1], 1.0, direct_noise_grad)
    gradient[0] = logit_grad - gradient[0] * ell[0] / model.ell_power * slope
    return value, gradient, log_variance, log_density
