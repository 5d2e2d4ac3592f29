"""`FieldDensityRegressor`."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from sklearn.utils.estimator_checks import parametrize_with_checks

from pmfield.sklearn import FieldDensityRegressor


@parametrize_with_checks([FieldDensityRegressor()])
def test_scikit_learn_check_passes(estimator, check):
    check(estimator)


def test_a_table_keeps_its_factors_and_loses_constant_columns():
    rng = np.random.default_rng(0)
    features = pd.DataFrame({"site": ["a", "b"] * 500, "constant": 1.0})
    counts = rng.poisson(np.where(features["site"] == "a", 0.5, 9))
    regressor = FieldDensityRegressor((0, None)).fit(features, counts)
    expected = counts.reshape(-1, 2).mean(axis=0)
    assert_allclose(regressor.predict(features[:2]), expected, rtol=0.04)
    assert regressor.predict_quantiles(features[:2], [0.5]).tolist() == [[0], [9]]
