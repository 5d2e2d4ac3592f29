"""Incomplete gamma and beta functions whose gradients in a shape are differences.

PyTensor sums a series for those gradients, one value at a time. Uncompiled, as when the
coordinates are planned, that takes minutes. The inverses lack them altogether.
"""

from typing import Any

from pytensor.graph.traversal import toposort
from pytensor.scalar.math import BetaInc, BetaIncInv, GammaInc, GammaIncC, GammaIncInv
from pytensor.tensor.elemwise import Elemwise

_RELATIVE_STEP = 1e-5  # The differences then have about nine digits.


class _NumericShapeGradient:
    """A mixin for a scalar Op whose inputs are shapes, and then one argument."""

    def pullback(self: Any, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        gradients = []
        for k, shape in enumerate(inputs[:-1]):
            step = _RELATIVE_STEP * shape
            ahead, behind = (
                self(*inputs[:k], x, *inputs[k + 1 :])
                for x in (shape + step, shape - step)
            )
            gradients.append(cotangents[0] * (ahead - behind) / (2 * step))
        return [*gradients, super().pullback(inputs, outputs, cotangents)[-1]]  # type: ignore[misc]


class NumericGammaInc(_NumericShapeGradient, GammaInc): ...


class NumericGammaIncC(_NumericShapeGradient, GammaIncC): ...


class NumericGammaIncInv(_NumericShapeGradient, GammaIncInv): ...


class NumericBetaInc(_NumericShapeGradient, BetaInc): ...


class NumericBetaIncInv(_NumericShapeGradient, BetaIncInv): ...


_REPLACEMENTS = {
    subclass.__bases__[1]: Elemwise(subclass())
    for subclass in _NumericShapeGradient.__subclasses__()
}


def use_numeric_shape_gradients(expression: Any, inputs: list[Any]) -> Any:
    """Replace those functions in the part of `expression` that follows `inputs`."""
    rebuilt: dict[Any, Any] = {}
    for node in toposort([expression], blockers=inputs):
        op = _REPLACEMENTS.get(type(getattr(node.op, "scalar_op", None)), node.op)
        if op is not node.op or any(x in rebuilt for x in node.inputs):
            outputs = op.make_node(*(rebuilt.get(x, x) for x in node.inputs)).outputs
            rebuilt |= zip(node.outputs, outputs, strict=True)
    return rebuilt.get(expression, expression)
