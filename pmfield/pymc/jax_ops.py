"""The same kernels, called from JAX. `ops.py` imports this when it is needed."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from pytensor.graph import Apply, FunctionGraph
from pytensor.link.jax.dispatch import jax_funcify

from pmfield.pymc.ops import KernelOp


@jax_funcify.register(KernelOp)
def _convert_to_jax(op: KernelOp, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    """A callback, whose gradient is the Op's own pullback, itself turned into JAX."""

    def run(*inputs: Any) -> list[Any]:
        shapes = type(op).shapes(*map(jnp.shape, inputs))
        outputs = [jax.ShapeDtypeStruct(shape, jnp.float64) for shape in shapes]
        return jax.pure_callback(op.run, outputs, *inputs, vmap_method="sequential")

    def forward(*inputs: Any) -> tuple[Any, Any]:
        outputs = run(*inputs)
        return outputs, (inputs, outputs)

    def backward(saved: Any, cotangents: Any) -> tuple[Any, ...]:
        inputs = [x.type() for x in node.inputs]
        outputs = [y.type() for y in node.outputs]
        output_gradients = [y.type() for y in node.outputs]
        graph = FunctionGraph(
            [*inputs, *outputs, *output_gradients],
            op.gradients(inputs, outputs, output_gradients),
        )
        results = jax_funcify(graph)(*saved[0], *saved[1], *cotangents)
        gradients_by_index = dict(zip(op.differentiable_inputs, results, strict=True))
        return tuple(gradients_by_index.get(k) for k in range(len(inputs)))

    call = jax.custom_vjp(run)
    call.defvjp(forward, backward)
    return call if len(node.outputs) > 1 else lambda *inputs: call(*inputs)[0]
