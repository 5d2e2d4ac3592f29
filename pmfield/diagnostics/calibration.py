"""How far a result's calibrated distribution is from its model's posterior."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pmfield.inference.averaging import ModelAverage
from pmfield.kernels.compile import Array


@dataclass(frozen=True)
class CalibrationEffect:
    """The distance between a model's posterior and the distribution that users get.

    The band, the draws and every `Estimate` come from a calibrated posterior, which is
    widened to allow for a model that is not exactly right.

    Parameters
    ----------
    total_variation : float
        Between the calibrated weights of the models and their posterior weights. It is
        0 if they are equal, and 1 if no model has weight in both.
    width_ratio : float
        The width of the calibrated band over that of the posterior's. It is the median
        over the distribution of the data.

    Examples
    --------
    >>> from pmfield.diagnostics.calibration import CalibrationEffect
    >>> print(CalibrationEffect(total_variation=0.25, width_ratio=1.1))
    the band is 1.10 times as wide as the posterior's, and the models' weights differ
    by 0.25 in total variation
    """

    total_variation: float
    width_ratio: float

    @classmethod
    def from_posteriors(
        cls,
        average: ModelAverage,
        calibrated_average: ModelAverage,
        band: Array,
        calibrated_band: Array,
        masses: Array,
    ) -> Self:
        """Measure the effect of a calibration.

        Parameters
        ----------
        average, calibrated_average : ModelAverage
            Two sets of weights, whose indices refer to one list of models.
        band, calibrated_band : ndarray of shape (2, ...)
            The lower and upper ends of each band of the density, at the same points.
        masses : ndarray
            The probability that each of those points represents.

        Returns
        -------
        CalibrationEffect
        """
        differences = np.bincount(
            np.r_[average.indices, calibrated_average.indices],
            weights=np.r_[average.weights, -calibrated_average.weights],
        )
        widths = band[1] - band[0]
        has_width = (widths > 0) & (masses > 0)
        width_ratio = 1.0  # That of a fixed density, whose bands both have no width.
        if has_width.any():
            calibrated_widths = calibrated_band[1] - calibrated_band[0]
            ratios = calibrated_widths[has_width] / widths[has_width]
            width_ratio = np.quantile(
                ratios, 0.5, weights=masses[has_width], method="inverted_cdf"
            )
        return cls(float(np.abs(differences).sum() / 2), float(width_ratio))

    def __str__(self) -> str:
        return (
            f"the band is {self.width_ratio:.2f} times as wide as the posterior's, and "
            f"the models' weights differ by {self.total_variation:.2f} in total "
            "variation"
        )
