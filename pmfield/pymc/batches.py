"""Write a batch of fields as a few distinct fields and an index into them.

`phi[group]` with N observations is an N by G array, which must never be computed.
"""

from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.pytensorf import resolve_shapes
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph import Constant
from pytensor.graph.traversal import graph_inputs
from pytensor.scalar import Identity
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from pmfield.pymc.arguments import evaluate


def enumerate_rows(fields: TensorVariable, resolve: bool = False) -> TensorVariable:
    """0, 1, 2, ... in the shape of the batch.

    With `resolve` they depend on what sets that shape, and not on the fields' values.
    """
    if fields.ndim == 1:
        return pt.constant(0, dtype="int64")
    shape = resolve_shapes(tuple(fields.shape)) if resolve else fields.shape
    batch = [n or shape[k] for k, n in enumerate(fields.type.shape[:-1])]
    return pt.arange(pt.prod(batch), dtype="int64").reshape(batch)


def split_rows(phi: TensorVariable) -> tuple[Any, TensorVariable]:
    """Return `fields` and `row`, such that phi = fields.reshape(-1, G)[row]."""
    node = phi.owner
    if node and _rearranges_batch(node):
        fields, row = split_rows(node.inputs[0])
        return fields, node.op(row[..., None], *node.inputs[1:])[..., 0]
    if node and isinstance(node.op, Elemwise) and not _is_alias(node):
        batched = [x for x in node.inputs if not all(x.type.broadcastable[:-1])]
        if len(batched) == 1:
            fields, row = split_rows(batched[0])
            zero_index = (0,) * (phi.ndim - 1)
            inputs = [
                fields if x is batched[0] else _unpad(x, zero_index)
                for x in node.inputs
            ]
            return node.op(*inputs), row
    return phi, enumerate_rows(phi, resolve=True)


def freeze_dims(row: TensorVariable) -> TensorVariable:
    """`row` as a constant if only the lengths of dims could change it.

    Constant observations cannot follow a resized dim, and constant rows let their
    statistics be computed once.
    """
    lengths = pm.modelcontext(None).dim_lengths.values()
    non_constants = {x for x in graph_inputs([row]) if not isinstance(x, Constant)}
    return pt.constant(evaluate(row)) if non_constants <= set(lengths) else row


def _unpad(x: TensorVariable, zero_index: tuple[int, ...]) -> TensorVariable:
    is_padded = x.owner and _is_padding(x.owner) and x.owner.inputs[0].ndim <= 1
    return x.owner.inputs[0] if is_padded else x[zero_index]


def _is_padding(node: Any) -> bool:
    return isinstance(node.op, DimShuffle) and bool(node.op.is_left_expand_dims)


def _is_alias(node: Any) -> bool:
    identity = isinstance(getattr(node.op, "scalar_op", None), Identity)
    return identity or isinstance(node.op, TypeCastingOp)


def _rearranges_batch(node: Any) -> bool:
    """Whether a node only picks or moves whole fields."""
    if isinstance(node.op, DimShuffle):
        return node.op.new_order[-1:] == (node.inputs[0].ndim - 1,)
    if not isinstance(node.op, Subtensor | AdvancedSubtensor):
        return False
    last_index = node.op.idx_list[node.inputs[0].ndim - 1 :]
    has_mask = any(x.type.dtype == "bool" and x.ndim > 1 for x in node.inputs[1:])
    return last_index in ((), (slice(None),)) and not has_mask
