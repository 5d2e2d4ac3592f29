"""A graph that is linked by address computes what the interpreted one does."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

import pmfield as pmf
from pmfield.pymc.graph_linking import LinkedGraph
from pmfield.pymc.interpreter import compile_quickly

GRID = pmf.Grid(0, 1, 8)


def test_graphs_that_differ_in_their_data_give_their_own_results():
    rng, field = np.random.default_rng(0), pt.vector("field", shape=(8,))
    strided = rng.normal(size=16)[::2]
    for x in rng.random((2, 20)):
        outputs = [
            pm.logp(pmf.FieldDensity.dist(field, GRID, interpolate=False), x),
            field[::-1],
        ]
        function = pytensor.function([field], outputs, mode="NUMBA")
        [node] = function.maker.fgraph.apply_nodes
        assert isinstance(node.op, LinkedGraph)
        logps, reversed_field = function(strided)
        np.testing.assert_allclose(logps, compile_quickly([field], outputs)(strided)[0])
        np.testing.assert_array_equal(reversed_field, strided[::-1])
        assert not np.shares_memory(reversed_field, strided)
