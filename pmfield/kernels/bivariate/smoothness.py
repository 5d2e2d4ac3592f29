"""MacKay's updates of the prior that `bivariate/smoothness.py` describes.

`squares` holds each coefficient's square over its prior variance, and `determined` the
fraction of that variance which the data remove.
"""

import numpy as np

from pmfield.kernels.bivariate.basis import Indices
from pmfield.kernels.compile import Array, kernel
from pmfield.kernels.vector import dot, sum_values

_ANISOTROPY_VARIANCE = 0.5  # Of its normal prior.
_LOG_VARIANCE_RANGE = 15.0  # The length of its uniform prior.
_MAX_LOG_VARIANCE_STEP = 4.0
_FREQUENCY_OFFSET = 4.0


@kernel
def compute_spectrum(frequencies: Indices, order: int, anisotropy: float) -> Array:
    """Return the prior variance at each of the (2, m) `frequencies`, up to a factor."""
    spectrum, ratio = np.empty(frequencies.shape[1]), np.exp(anisotropy)
    for k in range(spectrum.size):
        square = frequencies[0, k] ** 2 * ratio + frequencies[1, k] ** 2 / ratio
        spectrum[k] = (2 / (_FREQUENCY_OFFSET + square)) ** order
    return spectrum


@kernel
def update_log_variance(squares: Array, determined: Array) -> tuple[float, float]:
    """Return the step in a shared log variance, and its log Occam factor.

    The added 1 keeps the variance where the data could just detect the field. The base
    without a field stands for all smaller variances.
    """
    step = np.log((sum_values(squares) + 1) / sum_values(determined))
    step = min(max(step, -_MAX_LOG_VARIANCE_STEP), _MAX_LOG_VARIANCE_STEP)
    width = np.sqrt(2 * np.pi / (dot(determined, determined) / 2 + 0.25))
    return step, np.log(width / _LOG_VARIANCE_RANGE)


@kernel
def update_smoothness(
    frequencies: Indices,
    order: int,
    anisotropy: float,
    squares: Array,
    determined: Array,
) -> tuple[float, float, float]:
    """Return the steps in log variance and anisotropy, and their log Occam factor."""
    step, log_occam = update_log_variance(squares, determined)
    # The derivative of each log variance in the anisotropy.
    slopes, ratio = np.empty(squares.size), np.exp(anisotropy)
    for k in range(slopes.size):
        first, second = frequencies[0, k] ** 2 * ratio, frequencies[1, k] ** 2 / ratio
        slopes[k] = order * (second - first) / (_FREQUENCY_OFFSET + first + second)
    mean_slope = dot(determined, slopes) / sum_values(determined)
    gradient, curvature = -anisotropy / _ANISOTROPY_VARIANCE, 1 / _ANISOTROPY_VARIANCE
    information, shrinkage = 0.0, np.exp(-step)
    for k in range(slopes.size):
        slope = slopes[k] - mean_slope
        gradient += (squares[k] * shrinkage - determined[k]) * slope / 2
        curvature += determined[k] * slope**2 / 2
        information += (determined[k] * slope) ** 2 / 2
    change = min(max(gradient / curvature, -1.0), 1.0)
    log_occam -= np.log1p(_ANISOTROPY_VARIANCE * information) / 2
    log_occam -= anisotropy**2 / _ANISOTROPY_VARIANCE / 2
    return step - mean_slope * change, change, log_occam
