"""Bayesian model averaging: from evidences to weights and Bayes factors."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pmfield.inference.calibration import UNCALIBRATED, Calibration
from pmfield.kernels.compile import Array
from pmfield.kernels.density.averages import MIN_RELATIVE_WEIGHT, select_weights


class ModelAverage(NamedTuple):
    """The models that carry weight, as indices into those that were averaged."""

    indices: NDArray[np.intp]
    weights: Array  # They sum to 1.

    def sample_indices(self, size: int, rng: np.random.Generator) -> NDArray[np.intp]:
        """Return the model of each of `size` draws."""
        return self.indices[rng.choice(self.indices.size, size, p=self.weights)]


def average_models(
    log_joints: Array,
    calibration: Calibration = UNCALIBRATED,
    occam_terms: Array | float = 0.0,
    min_relative_weight: float = MIN_RELATIVE_WEIGHT,
) -> ModelAverage:
    """Weigh models by `log_joints`, the log of each one's prior times its evidence."""
    log_weights = calibration.temper(log_joints, occam_terms)
    # Tempering adds many light models, so the cut rises with it.
    threshold = min_relative_weight ** (calibration.evidence_power**0.5)
    return ModelAverage(*select_weights(log_weights, threshold))


def compute_log_evidence(log_joints: Array) -> float:
    """Return the log evidence of the average."""
    return float(np.logaddexp.reduce(log_joints))


def sum_weights_by_name(
    names: Iterable[str], weights: Iterable[float]
) -> dict[str, float]:
    """Return the total weight of each name, heaviest first."""
    totals: dict[str, float] = defaultdict(float)
    for name, weight in zip(names, weights, strict=True):
        totals[name] += float(weight)
    return dict(sorted(totals.items(), key=lambda item: -item[1]))
