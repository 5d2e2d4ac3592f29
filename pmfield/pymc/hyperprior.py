"""The functions of the default hyperprior, which `core/prior.py` defines."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy.special import logsumexp

from pmfield.core.prior import LOG_MEDIAN, LOG_SD, compute_log_hyperprior
from pmfield.kernels.compile import Array
from pmfield.pymc.piecewise import PiecewiseDensity
from pmfield.pymc.scalar_distribution import ScalarDistribution

# The values of log(ell / L) at which the density is tabulated for its cdf and draws.
_LOG_SCALES = LOG_MEDIAN + LOG_SD * np.linspace(-9, 9, 2001)
_MIN_LOG_DENSITY = -700.0  # exp underflows soon after this.


@dataclass(frozen=True)
class Hyperprior(ScalarDistribution):
    """The distribution of ell, on a domain of this `length`."""

    length: float
    cutoff: float

    def build_transform(self, *params: Any) -> Any:
        raise NotImplementedError("SmoothnessScale registers its own transform.")

    def logp(self, x: Any, *params: Any) -> TensorVariable:
        log_scale = pt.log(x / np.float64(self.length))
        logp = compute_log_hyperprior(log_scale, np.float64(self.cutoff)) - log_scale
        return pt.switch(x > 0, logp - self._log_area - np.log(self.length), -np.inf)

    def log_tail_mass(self, x: Any, upper: bool, *params: Any) -> TensorVariable:
        log_scale = pt.log(pt.maximum(x, 0) / np.float64(self.length))
        if upper:
            return self._pieces.reflect().log_mass_below(0, -log_scale)
        return self._pieces.log_mass_below(0, log_scale)

    def icdf(self, probability: Any, *params: Any) -> TensorVariable:
        return np.float64(self.length) * pt.exp(self._pieces.quantile(0, probability))

    def median(self, *params: Any) -> TensorVariable:
        cdf = np.exp(self._logs - self._log_area).cumsum()
        log_scale = _LOG_SCALES[np.searchsorted(cdf, cdf[-1] / 2)]
        return pt.constant(self.length * np.exp(log_scale), dtype="float64")

    @cached_property
    def _logs(self) -> Array:
        return compute_log_hyperprior(_LOG_SCALES, self.cutoff).clip(_MIN_LOG_DENSITY)

    @cached_property
    def _log_area(self) -> np.float64:
        return logsumexp(self._logs) + np.log(_LOG_SCALES[1] - _LOG_SCALES[0])

    @property
    def _pieces(self) -> PiecewiseDensity:
        logs = self._logs[None] - self._log_area
        left, right = pt.constant(logs[:, :-1]), pt.constant(logs[:, 1:])
        return PiecewiseDensity(_LOG_SCALES, left, right, np.zeros(2))
