"""The log densities and scores of the parametric base distributions.

Each kernel takes standardised values `z`, and sets arrays of the same size: `logs` to
the log density up to a constant, `slopes` to its derivative in z, and `shape_scores` to
its derivative in the shape parameter. No output may share memory with `z`.
"""

import numpy as np

from pmfield.kernels.compile import Array, kernel
from pmfield.kernels.vector import add_scaled, exponentiate, take_logs

_MAX_EXPONENT = 25.0  # Beyond this, exp continues along its tangent and stays finite.
_CUSP_ROUNDING = 1e-3  # Added to z^2, to make the Laplace density differentiable.
# Limits on the exponential power's sides, which a grid could not resolve if steeper.
_MAX_POWER, _MAX_POWER_EXPONENT = 30.0, 3.0


@kernel
def evaluate_normal(z: Array, logs: Array, slopes: Array) -> None:
    for i in range(z.size):
        logs[i], slopes[i] = -0.5 * z[i] * z[i], -z[i]


@kernel
def evaluate_student(
    log_dof: float, z: Array, logs: Array, slopes: Array, shape_scores: Array
) -> None:
    """Student's t, with exp(log_dof) degrees of freedom."""
    dof = np.exp(log_dof)
    for i in range(z.size):
        logs[i] = 1 + z[i] * z[i] / dof
    take_logs(logs)
    for i in range(z.size):
        slopes[i] = -(dof + 1) * z[i] / (dof + z[i] * z[i])
        shape_scores[i] = -0.5 * (slopes[i] * z[i] + dof * logs[i])
        logs[i] *= -0.5 * (dof + 1)


@kernel
def evaluate_log_gamma(
    skew: float, z: Array, logs: Array, slopes: Array, shape_scores: Array
) -> None:
    """The log of a gamma variable: (1 + u - exp(u)) / skew^2, with u = skew z.

    It is normal at skew 0, and Gumbel at -1.
    """
    for i in range(z.size):
        logs[i] = min(skew * z[i], _MAX_EXPONENT)
    exponentiate(logs)
    inverse = 1 / skew if skew else 0.0
    for i in range(z.size):
        u, exponential = skew * z[i], logs[i]
        if abs(u) > 1e-3:
            extrapolated = exponential * (1 + max(u - _MAX_EXPONENT, 0.0))
            logs[i] = (u + 1 - extrapolated) * inverse * inverse
            slopes[i] = (1 - exponential) * inverse
            shape_scores[i] = (slopes[i] * z[i] - 2 * logs[i]) * inverse
        else:  # A Taylor series of (exp(u) - 1 - u) / u^2 avoids cancellation.
            ratio = 0.5 + u / 6 + u * u / 24
            logs[i] = -z[i] * z[i] * ratio
            slopes[i] = -z[i] * (1 + u * ratio)
            shape_scores[i] = -z[i] * z[i] * z[i] * (1 / 6 + u / 12)


@kernel
def evaluate_exponential_power(
    log_power: float, z: Array, logs: Array, slopes: Array, shape_scores: Array
) -> None:
    """-|z / w|^p, which is Laplace at p = 1 and tends to uniform as p grows.

    p saturates at _MAX_POWER. The width w = sqrt(3) exp(-0.8 / p^1.5) keeps the
    variance near 1.
    """
    power = 1 / (np.exp(-max(log_power, -1.0)) + 1 / _MAX_POWER)
    log_shrinkage = 0.8 / power**1.5
    saturation_slope = 1 - power / _MAX_POWER  # d log p / d log_power
    for i in range(z.size):
        log_distance = 0.5 * np.log((z[i] * z[i] + _CUSP_ROUNDING) / 3) + log_shrinkage
        shape_scores[i] = power * log_distance
        logs[i] = min(shape_scores[i], _MAX_POWER_EXPONENT)
    exponentiate(logs)
    for i in range(z.size):
        exponent, exponential = shape_scores[i], logs[i]
        logs[i] = -exponential * (1 + max(exponent - _MAX_POWER_EXPONENT, 0.0))
        slopes[i] = -exponential * power * z[i] / (z[i] * z[i] + _CUSP_ROUNDING)
        shape_scores[i] = exponential * (1.5 * power * log_shrinkage - exponent)
        shape_scores[i] *= saturation_slope


@kernel
def evaluate_pearson(
    skew: float,
    edge_width: float,
    z: Array,
    logs: Array,
    slopes: Array,
    shape_scores: Array,
) -> None:
    """Pearson's type III: w = 1 + skew z is gamma, with mean 1 and sd |skew| > 0.

    A softplus of `edge_width` keeps w above 0. Its derivative is the Jacobian.
    """
    shape = 1 / (skew * skew)
    for i in range(z.size):
        x = (1 + skew * z[i]) / edge_width
        if abs(x) < 30:
            exponential = np.exp(x)
            softplus = np.log1p(exponential)
            sigmoid, log_sigmoid = exponential / (1 + exponential), x - softplus
        else:
            softplus = max(x, 0.0)
            sigmoid, log_sigmoid = (1.0, 0.0) if x > 0 else (0.0, x)
        w = edge_width * softplus
        log_w = np.log(w) if w > 0 else x + np.log(edge_width)
        slope = (shape - 1) * (sigmoid / w if w > 0 else 1 / edge_width)
        slope += (1 - sigmoid) / edge_width - shape * sigmoid
        logs[i] = (shape - 1) * log_w - shape * (w - 1) + log_sigmoid
        slopes[i] = skew * slope
        shape_scores[i] = z[i] * slope - 2 * shape / skew * (log_w - w + 1)


@kernel
def evaluate_logit_beta(
    location: float,
    scale: float,
    z: Array,
    logs: Array,
    slopes: Array,
    shape_scores: Array,
) -> None:
    """location + scale z is the logit of a beta variable y with mean expit(location).

    The two beta parameters add up to 1 / (scale^2 mean (1 - mean)). `shape_scores` is
    the derivative in the location at fixed z.
    """
    mean = 1 / (1 + np.exp(-min(max(location, -_MAX_EXPONENT), _MAX_EXPONENT)))
    concentration = 1 / (scale * scale * mean * (1 - mean))
    for i in range(z.size):
        x = scale * z[i]
        # log(1 - mean + mean exp(x)) is log(mixed) + max(x, 0), which cannot overflow.
        decay = np.exp(-abs(x))
        mixed = mean + (1 - mean) * decay if x > 0 else 1 - mean + mean * decay
        y = (mean if x > 0 else mean * decay) / mixed
        logs[i] = concentration * (mean * x - np.log(mixed) - max(x, 0.0))
        slopes[i] = concentration * scale * (mean - y)
        shape_scores[i] = (2 * mean - 1) * logs[i]
        shape_scores[i] += concentration * (mean * (1 - mean) * x + mean - y)


@kernel
def evaluate_normal_mixture(
    parameters: Array, min_log_sd: float, z: Array, logs: Array, scores: Array
) -> None:
    """A mixture whose `parameters` are each normal's log weight, mean and log sd.

    `scores` gets one row per parameter. The row of a log weight is that component's
    responsibility, and the slope in z is minus the sum of the rows of the means.
    """
    max_logs = np.full(z.size, -np.inf)
    for k in range(0, parameters.size, 3):
        mean, log_sd = parameters[k + 1], parameters[k + 2]
        log_height = parameters[k] - log_sd
        inverse_sd = np.exp(-max(log_sd, min_log_sd))
        component, residuals = scores[k], scores[k + 1]
        for i in range(z.size):
            residuals[i] = (z[i] - mean) * inverse_sd
            component[i] = log_height - 0.5 * residuals[i] * residuals[i]
            max_logs[i] = component[i] if component[i] > max_logs[i] else max_logs[i]
    for i in range(z.size):
        logs[i] = 0.0
    for k in range(0, parameters.size, 3):
        add_scaled(scores[k], -1.0, max_logs)
        exponentiate(scores[k])
        add_scaled(logs, 1.0, scores[k])
    for k in range(0, parameters.size, 3):
        inverse_sd = np.exp(-max(parameters[k + 2], min_log_sd))
        responsibilities = scores[k]
        mean_scores = scores[k + 1]
        sd_scores = scores[k + 2]
        for i in range(z.size):
            residual = mean_scores[i]
            responsibilities[i] /= logs[i]
            sd_scores[i] = responsibilities[i] * (residual * residual - 1)
            mean_scores[i] = residual * (responsibilities[i] * inverse_sd)
    take_logs(logs)
    add_scaled(logs, 1.0, max_logs)
