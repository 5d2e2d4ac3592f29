"""Data that travel with a tensor of values, such as the ends of observed intervals.

They are attached to the values and not to the distribution, so `pm.observe` replaces
them together.
"""

from collections.abc import Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor.graph import Apply, FunctionGraph, Op, Variable, node_rewriter
from pytensor.scalar import Cast
from pytensor.tensor import TensorVariable
from pytensor.tensor.rewriting.basic import register_canonicalize


class WithRowData(Op):
    """The identity on its first input. The other inputs have the `names`."""

    __props__ = ("names",)

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [inputs[0].type()])

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        output_storage[0][0] = inputs[0].copy()

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        return False

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [shapes[0]]


def attach_row_data(values: Any, row_data: dict[str, Any]) -> Any:
    if not row_data:
        return values
    return WithRowData(tuple(row_data))(
        *map(pt.as_tensor, [values, *row_data.values()])
    )


def split_row_data(values: Any) -> tuple[TensorVariable, dict[str, TensorVariable]]:
    """Return the plain values, and the data that are attached to them."""
    node = values.owner
    while node and isinstance(getattr(node.op, "scalar_op", None), Cast):
        node = node.inputs[0].owner
    if node and isinstance(node.op, WithRowData):
        return node.inputs[0], dict(zip(node.op.names, node.inputs[1:], strict=True))
    return values, {}


@register_canonicalize("fast_compile")
@node_rewriter([WithRowData])
def _remove_row_data(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    return [node.inputs[0]]
