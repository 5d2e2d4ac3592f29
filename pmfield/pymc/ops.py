"""The kernels as PyTensor Ops, for its Python, Numba and JAX backends.

A kernel takes its inputs and then its outputs, all as flat arrays of float64, and it
handles a whole batch. The outputs start at zero.
"""

import zlib
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.gradient import DisconnectedType, disconnected_type, grad_not_implemented
from pytensor.graph import Apply, Op, node_rewriter
from pytensor.graph.rewriting.basic import in2out
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import (
    numba_njit,
    register_funcify_default_op_cache_key,
)

from pmfield.kernels.compile import Array, source_hash
from pmfield.kernels.pymc import fitted_likelihood as fitted
from pmfield.kernels.pymc import (
    knots,
    latent,
    lattice,
    linking,
    marginal,
    pieces,
    whitening,
)
from pmfield.kernels.pymc import tilt as exponential_tilt
from pmfield.kernels.pymc import warp as scale_warp

Tensors = Sequence[Any]
_NO_HESSIAN_MESSAGE = "pmfield's compiled kernels have first derivatives only."


class KernelOp(Op):
    """An Op that runs `kernel`, whose outputs have the shapes that `shapes` gives.

    `differentiable_inputs` holds the indices of the inputs that have a gradient.
    """

    __props__ = ()
    kernel: ClassVar[Any]
    shapes: ClassVar[Callable[..., Any]]
    differentiable_inputs: ClassVar[tuple[int, ...]] = ()

    def gradients(
        self, inputs: Tensors, outputs: Tensors, cotangents: Tensors
    ) -> Tensors:
        """Return the gradients in `differentiable_inputs`, given the outputs'."""
        return [
            grad_not_implemented(self, k, inputs[k], _NO_HESSIAN_MESSAGE)
            for k in self.differentiable_inputs
        ]

    def run(self, *inputs: Any) -> list[Array]:
        outputs = [np.zeros(s) for s in type(self).shapes(*map(np.shape, inputs))]
        flat = [
            np.require(x, np.float64, ["C", "W"]).reshape(-1)
            for x in (*inputs, *outputs)
        ]
        type(self).kernel(*flat)
        return outputs

    def make_node(self, *inputs: Any) -> Apply:
        tensors = [pt.as_tensor(x).astype("float64") for x in inputs]
        # NaN stands for an unknown length, because it survives arithmetic.
        static_shapes = [tuple(np.array(x.type.shape, float)) for x in tensors]
        outputs = [
            pt.tensor(
                dtype="float64", shape=tuple(int(n) if n >= 0 else None for n in s)
            )
            for s in type(self).shapes(*static_shapes)
        ]
        return Apply(self, tensors, outputs)

    def perform(self, node: Apply, inputs: Tensors, output_storage: Any) -> None:
        for storage, result in zip(output_storage, self.run(*inputs), strict=True):
            storage[0] = result

    def infer_shape(self, node: Apply, shapes: Tensors) -> Tensors:
        return list(type(self).shapes(*map(tuple, shapes)))

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        count = len(node.outputs)
        return [
            [k in self.differentiable_inputs] * count for k in range(len(node.inputs))
        ]

    def pullback(self, inputs: Tensors, outputs: Tensors, cotangents: Tensors) -> Any:
        cotangents = [
            pt.zeros_like(output)
            if isinstance(cotangent.type, DisconnectedType)
            else cotangent
            for cotangent, output in zip(cotangents, outputs, strict=True)
        ]
        gradients_by_index = dict(
            zip(
                self.differentiable_inputs,
                self.gradients(inputs, outputs, cotangents),
                strict=True,
            )
        )
        return [
            gradients_by_index.get(k, disconnected_type()) for k in range(len(inputs))
        ]


class ValueAndGradientOp(KernelOp):
    """An Op whose next outputs are the gradients of its first: one pass gives all."""

    def gradients(
        self, inputs: Tensors, outputs: Tensors, cotangents: Tensors
    ) -> Tensors:
        return [
            cotangents[0] * gradient
            for gradient in outputs[1 : 1 + len(self.differentiable_inputs)]
        ]

    def pullback(self, inputs: Tensors, outputs: Tensors, cotangents: Tensors) -> Any:
        if all(
            isinstance(cotangent.type, DisconnectedType) for cotangent in cotangents[1:]
        ):
            return super().pullback(inputs, outputs, cotangents)
        return [
            grad_not_implemented(self, index, x, _NO_HESSIAN_MESSAGE)
            if index in self.differentiable_inputs
            else disconnected_type()
            for index, x in enumerate(inputs)
        ]


@register_funcify_default_op_cache_key(KernelOp)
def _convert_to_numba(op: KernelOp, node: Apply, **kwargs: Any) -> tuple[Any, int]:
    # Numba cannot loop over arrays of different dimensions, so this generates code.
    input_names = [f"x{k}" for k in range(len(node.inputs))]
    output_names = [f"y{k}" for k in range(len(node.outputs))]
    lines = [
        f"def run({', '.join(input_names)}):",
        f"sizes = shapes({', '.join(f'{x}.shape' for x in input_names)})",
        *(f"{y} = np.zeros(sizes[{k}])" for k, y in enumerate(output_names)),
        f"call(({', '.join(f'{x}.ravel()' for x in input_names + output_names)}))",
        f"return {', '.join(output_names)}",
    ]
    scope = {
        "np": np,
        "call": linking.link_by_address(type(op).kernel),
        "shapes": numba_njit(type(op).shapes),
    }
    run = compile_numba_function_src("\n    ".join(lines), "run", globals() | scope)
    # PyTensor's disk cache cannot see this file change, so the key carries its source.
    key = zlib.crc32(Path(__file__).read_bytes(), source_hash(linking.__name__))
    return numba_njit(run), key


@node_rewriter([KernelOp])
def _load_jax_support(fgraph: Any, node: Apply) -> None:
    """JAX is optional and slow to import, so this waits for a graph meant for it."""
    import_module("pmfield.pymc.jax_ops")


optdb.register("pmfield_load_jax_support", in2out(_load_jax_support), "jax", position=0)


class Unwhiten(KernelOp):
    kernel = whitening.unwhiten
    differentiable_inputs = (2, 3, 4)

    @staticmethod
    def shapes(layout: Any, table: Any, ells: Any, conditioning: Any, z: Any) -> Any:
        return (*z[:-1], z[-1] + 1), z[:-1], z[:-1]

    def gradients(self, inputs: Tensors, outputs: Tensors, cotangents: Tensors) -> Any:
        return UnwhitenPullback()(*inputs, outputs[0], *cotangents)


class UnwhitenPullback(KernelOp):
    kernel = whitening.pull_back_unwhiten
    differentiable_inputs = tuple(range(2, 9))

    @staticmethod
    def shapes(*inputs: Any) -> Any:
        return inputs[2:5]


class Whiten(KernelOp):
    kernel = whitening.whiten
    differentiable_inputs = (2, 3, 4)

    @staticmethod
    def shapes(
        layout: Any, table: Any, ells: Any, conditioning: Any, fields: Any
    ) -> Any:
        return ((*fields[:-1], fields[-1] - 1),)


class LogPrior(KernelOp):
    kernel = lattice.compute_log_prior
    differentiable_inputs = (1, 2)

    @staticmethod
    def shapes(layout: Any, ells: Any, fields: Any) -> Any:
        return (fields[:-1],)

    def gradients(self, inputs: Tensors, outputs: Tensors, cotangents: Tensors) -> Any:
        return LogPriorPullback()(*inputs, *cotangents)


class LogPriorPullback(KernelOp):
    kernel = lattice.pull_back_log_prior
    differentiable_inputs = (1, 2, 3)

    @staticmethod
    def shapes(layout: Any, ells: Any, fields: Any, logps_grad: Any) -> Any:
        return ells, fields


class Unwarp(KernelOp):
    kernel = scale_warp.unwarp_scale
    differentiable_inputs = (1,)

    @staticmethod
    def shapes(table: Any, coordinates: Any) -> Any:
        return coordinates, coordinates

    def gradients(self, inputs: Tensors, outputs: Tensors, cotangents: Tensors) -> Any:
        return [UnwarpPullback()(*inputs, outputs[0], *cotangents)]


class UnwarpPullback(KernelOp):
    kernel = scale_warp.pull_back_unwarp
    differentiable_inputs = (1, 2, 3, 4)

    @staticmethod
    def shapes(*inputs: Any) -> Any:
        return (inputs[1],)


class Warp(KernelOp):
    kernel = scale_warp.warp_scale
    differentiable_inputs = (1,)

    @staticmethod
    def shapes(table: Any, ells: Any) -> Any:
        return (ells,)


class KnotHeights(KernelOp):
    kernel = knots.compute_knot_heights
    differentiable_inputs = (1,)

    @staticmethod
    def shapes(layout: Any, fields: Any) -> Any:
        return ((*fields[:-1], 2 * fields[-1] + 1),)

    def gradients(self, inputs: Tensors, outputs: Tensors, cotangents: Tensors) -> Any:
        return [KnotHeightsPullback()(*inputs, *cotangents)]


class KnotHeightsPullback(KernelOp):
    kernel = knots.pull_back_knot_heights
    differentiable_inputs = (1, 2)

    @staticmethod
    def shapes(layout: Any, fields: Any, heights_grad: Any) -> Any:
        return (fields,)


class Interpolate(KernelOp):
    kernel = pieces.interpolate_heights
    differentiable_inputs = (1, 3)

    @staticmethod
    def shapes(axis: Any, heights: Any, rows: Any, u: Any) -> Any:
        return (u,)

    def gradients(self, inputs: Tensors, outputs: Tensors, cotangents: Tensors) -> Any:
        return InterpolatePullback()(*inputs, *cotangents)


class InterpolatePullback(KernelOp):
    kernel = pieces.pull_back_interpolation
    differentiable_inputs = (1, 3, 4)

    @staticmethod
    def shapes(*inputs: Any) -> Any:
        return inputs[1], inputs[3]


class TriangleMasses(KernelOp):
    kernel = pieces.compute_triangle_masses
    differentiable_inputs = (1, 2)

    @staticmethod
    def shapes(widths: Any, left: Any, right: Any) -> Any:
        return left, left

    def gradients(self, inputs: Tensors, outputs: Tensors, cotangents: Tensors) -> Any:
        return TriangleMassesPullback()(*inputs, *cotangents)


class TriangleMassesPullback(KernelOp):
    kernel = pieces.pull_back_triangle_masses
    differentiable_inputs = (1, 2, 3, 4)

    @staticmethod
    def shapes(*inputs: Any) -> Any:
        return inputs[1:3]


class Tilt(KernelOp):
    kernel = exponential_tilt.tilt_fields
    differentiable_inputs = (2,)

    @staticmethod
    def shapes(layout: Any, statistics: Any, fields: Any) -> Any:
        return (fields,)

    def gradients(self, inputs: Tensors, outputs: Tensors, cotangents: Tensors) -> Any:
        return [TiltPullback()(*inputs[:2], *outputs, *cotangents)]


class TiltPullback(KernelOp):
    kernel = exponential_tilt.pull_back_tilt
    differentiable_inputs = (2, 3)

    @staticmethod
    def shapes(layout: Any, statistics: Any, tilted: Any, tilted_grad: Any) -> Any:
        return (tilted,)


class WeightedHeights(ValueAndGradientOp):
    kernel = knots.sum_weighted_heights
    differentiable_inputs = (1, 2)

    @staticmethod
    def shapes(layout: Any, fields: Any, weights: Any) -> Any:
        return (), fields, weights


class LatentValues(KernelOp):
    kernel = latent.compute_latent_values
    differentiable_inputs = (1, 3, 4, 5)

    @staticmethod
    def shapes(*inputs: Any) -> Any:
        return inputs[5], inputs[5], inputs[5]

    def gradients(self, inputs: Tensors, outputs: Tensors, cotangents: Tensors) -> Any:
        return LatentValuesPullback()(*inputs, *cotangents)


class LatentValuesPullback(KernelOp):
    kernel = latent.pull_back_latent_values
    differentiable_inputs = (1, *range(3, 9))

    @staticmethod
    def shapes(*inputs: Any) -> Any:
        return inputs[1], inputs[3], inputs[4], inputs[5]


class LatentTails(KernelOp):
    kernel = latent.compute_latent_tails
    differentiable_inputs = (1, 3, 4, 5)

    @staticmethod
    def shapes(*inputs: Any) -> Any:
        return inputs[5], inputs[5]


class Evidence(ValueAndGradientOp):
    kernel = marginal.compute_evidence
    differentiable_inputs = (1,)

    @staticmethod
    def shapes(layout: Any, ells: Any, counts: Any) -> Any:
        return ells, ells


class FittedLikelihood(ValueAndGradientOp):
    kernel = fitted.compute_fitted_likelihood
    differentiable_inputs = (1,)

    @staticmethod
    def shapes(packed: Any, logs: Any) -> Any:
        return (), logs, logs


unwhiten: Any = Unwhiten()
whiten: Any = Whiten()
log_prior: Any = LogPrior()
unwarp: Any = Unwarp()
warp: Any = Warp()
knot_heights: Any = KnotHeights()
interpolate: Any = Interpolate()
triangle_masses: Any = TriangleMasses()
tilt: Any = Tilt()
weighted_heights: Any = WeightedHeights()
latent_values: Any = LatentValues()
latent_tails: Any = LatentTails()
evidence: Any = Evidence()
fitted_likelihood: Any = FittedLikelihood()
