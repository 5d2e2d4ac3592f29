"""The evaluation of the base law at many points, and its tabulation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from pmfield.core.atoms import NO_ATOMS
from pmfield.data.support import Support
from pmfield.kernels.regression.components import (
    COMPONENT_SIZE,
    add_point,
    set_components,
)
from pmfield.kernels.regression.evaluation import evaluate_standard_law
from pmfield.regression.engine.tabulation import Mesh, _fill_gaps


@pytest.mark.parametrize("side", [0, -1, 1])
def test_both_kernels_give_one_law(side):
    rng = np.random.default_rng(0)
    predictors = rng.normal(size=(2 + 2 * COMPONENT_SIZE, 40))
    predictors *= rng.choice([0, 1e-7, 0.01, 1], predictors.shape)
    z = np.tile(np.r_[-1e80, np.sinh(np.linspace(-6, 6, 21)), 1e80], (40, 1))
    components, gradient = np.empty((2, COMPONENT_SIZE)), np.zeros(len(predictors))
    expected = []
    for row, points in enumerate(z):
        set_components(predictors, row, 0.01, components)
        expected.append(
            [add_point(components, 0.01, p, side, 1.0, gradient) for p in points]
        )
    actual = evaluate_standard_law(predictors, 0.01, z, side)
    assert_allclose(actual, np.abs(expected), rtol=1e-7, atol=1e-100)


def test_a_distant_knot_does_not_take_the_mass():
    knots = _fill_gaps(np.r_[np.linspace(-4, 4, 100), 1e10])
    mesh = Mesh(knots, Support(-np.inf, np.inf, False), False)
    table = np.pad(stats.t(2).pdf(knots), 1)[None]
    density = mesh.create_density(mesh.normalize(table)[0], NO_ATOMS, None)
    assert density.median() == pytest.approx(0, abs=0.1)
