import numpy as np
from numpy.testing import assert_allclose
from scipy import special

from pmfield.inference.averaging import average_models
from pmfield.inference.calibration import Calibration


def test_weights_are_posterior_probabilities_of_models_that_matter():
    average = average_models(np.array([-1001.0, -1020.0, -1000.0, -np.inf]))
    assert average.indices.tolist() == [0, 2]
    assert_allclose(average.weights, special.softmax([0, 1]))


def test_calibration_discounts_occam_terms_up_to_limit():
    calibration = Calibration(0.5, occam_discount=0.5, max_discounted_occam=4)
    average = average_models(np.zeros(3), calibration, np.array([0.0, 2.0, 100.0]))
    assert_allclose(average.weights, special.softmax([0, 0.5, 1]))
