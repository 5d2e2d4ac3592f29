import numpy as np
from numpy.testing import assert_allclose

from pmfield.kernels.vector import exponentiate, take_logs


def test_exp_and_log_agree_with_numpy():
    x = np.r_[np.linspace(-690, 690, 2001), np.linspace(-1, 1, 2001)]
    exponentiate(values := x.copy())
    assert_allclose(values, np.exp(x), rtol=1e-15)
    take_logs(logs := values.copy())
    assert_allclose(logs, np.log(values), rtol=1e-15)
