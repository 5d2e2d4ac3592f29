"""Compile a graph that has our Ops once, and let its callers link to it by address.

Numba would optimise the whole graph again inside each of nutpie's wrappers, and never
caches those. PyTensor's own cache is keyed on the graph's constants, so it would miss
on every new data set. Here the data become inputs, and the wrappers see a single call.
"""

import zlib
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor import config
from pytensor.compile import In, Out, optdb
from pytensor.compile.aliasing import insert_deepcopy
from pytensor.compile.builders import FinalizedOpFromGraph
from pytensor.graph import graph_rewriter
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import (
    numba_funcify_and_cache_key,
    numba_njit,
    register_funcify_and_cache_key,
)
from pytensor.tensor import TensorConstant, TensorType

from pmfield.kernels.compile import source_hash
from pmfield.kernels.pymc import linking
from pmfield.pymc.ops import KernelOp

# Smaller integer constants may be shapes or axes, which Ops read when they compile.
_MAX_STATIC_SIZE = 8
_SOURCE_HASH = zlib.crc32(Path(__file__).read_bytes(), source_hash(linking.__name__))


class LinkedGraph(FinalizedOpFromGraph):
    """A graph that is already rewritten."""


@graph_rewriter
def _wrap_graph(fgraph: Any) -> None:
    """Wrap a function of tensors. One that draws or updates its inputs is unchanged."""
    variables = [*fgraph.inputs, *fgraph.outputs]
    if not (
        any(isinstance(node.op, KernelOp) for node in fgraph.apply_nodes)
        and all(isinstance(x.type, TensorType) for x in variables)
        and hasattr(fgraph, "destroyers")
        and not any(map(fgraph.destroyers, fgraph.inputs))
    ):
        return
    # The wrapper hides any views, so its outputs must not be views.
    insert_deepcopy(
        fgraph, list(map(In, fgraph.inputs)), list(map(Out, fgraph.outputs))
    )
    nodes = fgraph.toposort()
    constants = dict.fromkeys(x for node in nodes for x in node.inputs if _is_data(x))
    inputs = [*fgraph.inputs, *constants]
    inner = FrozenFunctionGraph.from_toposort(inputs, fgraph.outputs, nodes)
    op = LinkedGraph(inputs, list(fgraph.outputs), fgraph=inner)
    arrays = [pt.constant(np.require(x.data, requirements="C")) for x in constants]
    outputs: Any = op(*fgraph.inputs, *arrays, return_list=True)
    fgraph.replace_all(list(zip(fgraph.outputs, outputs, strict=True)))


def _is_data(x: Any) -> bool:
    return isinstance(x, TensorConstant) and (
        x.dtype.startswith("float") or x.data.size > _MAX_STATIC_SIZE
    )


@register_funcify_and_cache_key(LinkedGraph)
def _convert_to_numba(op: LinkedGraph, node: Any, **kwargs: Any) -> tuple[Any, Any]:
    inner, key = numba_funcify_and_cache_key(op.fgraph, squeeze_output=True)
    if key is None:
        return inner, None
    types = tuple(numba.typeof(np.empty((1,) * x.ndim, x.dtype)) for x in node.inputs)
    # PyTensor's key omits the types and its flags, and cannot see this code change.
    key = sha256(
        f"{key}{types}{config.numba__fastmath}{_SOURCE_HASH}".encode()
    ).hexdigest()
    names = ", ".join(f"x{k}" for k in range(len(types)))
    source = f"def graph({names}): return inner({names})"
    graph = compile_numba_function_src(
        source, "graph", globals() | {"inner": inner}, cache_key=key
    )
    call = linking.link_function(numba_njit(graph, cache=True), types, f"pmfield_{key}")
    # A call by address converts nothing, so the arguments get exactly those types.
    arrays = [f"np.asarray(x{k}, np.{x.dtype})" for k, x in enumerate(node.inputs)]
    arguments = "".join(
        f"np.ascontiguousarray({array}), " if x.ndim else f"{array}, "
        for array, x in zip(arrays, types, strict=True)
    )
    source = f"def run({names}): return call(({arguments}))"
    run = compile_numba_function_src(source, "run", globals() | {"call": call})
    return numba_njit(run), key


optdb.register("pmfield_wrap_graph", _wrap_graph, "numba", position=101)
