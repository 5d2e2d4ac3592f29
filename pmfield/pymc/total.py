"""Replace a sum of pointwise log-likelihoods by a cheaper formula for the total."""

from collections.abc import Callable, Sequence
from typing import Any

from pytensor.graph import Apply, FunctionGraph, Op, Variable, node_rewriter
from pytensor.link.numba.dispatch.basic import (
    numba_njit,
    register_funcify_default_op_cache_key,
)
from pytensor.tensor.basic import second
from pytensor.tensor.math import Sum
from pytensor.tensor.rewriting.basic import register_canonicalize, register_specialize


class WithTotal(Op):
    """The identity on `terms`, which also carries an expression equal to their sum.

    A sampler only ever sums the terms and so gets the total; LOO gets the terms.
    """

    __props__ = ()
    view_map = {0: [0]}  # noqa: RUF012

    def make_node(self, *inputs: Variable) -> Apply:
        terms, _total = inputs
        return Apply(self, inputs, [terms.type()])

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        output_storage[0][0] = inputs[0]

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [shapes[0]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        # The gradient of a plain sum is one number, broadcast.
        node = cotangents[0].owner
        if node and node.op == second and all(node.inputs[1].type.broadcastable):
            return [inputs[0].zeros_like(), node.inputs[1].squeeze()]
        return [cotangents[0], inputs[1].zeros_like()]


with_total: Any = WithTotal()


@register_funcify_default_op_cache_key(WithTotal)
def _compile_with_total(op: WithTotal, **kwargs: Any) -> Callable:
    return numba_njit(lambda terms, total: terms)


@register_canonicalize
@node_rewriter([Sum])
def use_total(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    source = node.inputs[0].owner
    if source and isinstance(source.op, WithTotal) and node.outputs[0].type.ndim == 0:
        return [source.inputs[1]]
    return None


@register_specialize
@node_rewriter([WithTotal])
def use_terms(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    return [node.inputs[0]]
