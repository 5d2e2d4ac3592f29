"""A model's log density as a NumPy function of some of its variables."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import transforms
from pymc.initial_point import make_initial_point_expression
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.utils import (
    local_check_parameter_to_ninf_switch,
    replace_rvs_by_values,
)
from pytensor.gradient import NullTypeGradError
from pytensor.graph import FunctionGraph, rewrite_graph
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.basic import MergeOptimizer, in2out
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor import TensorVariable
from pytensor.tensor.rewriting.basic import unconditional_constant_folding
from pytensor.tensor.sharedvar import TensorSharedVariable

from pmfield.inference.convergence import ConvergenceError
from pmfield.kernels.compile import Array
from pmfield.pymc.arguments import as_tensor
from pmfield.pymc.interpreter import compile_quickly
from pmfield.pymc.plane.variables import PlaneFieldRV
from pmfield.pymc.total import use_total
from pmfield.pymc.variables import (
    FieldDensityRV,
    FieldPriorRV,
    SmoothnessScaleRV,
    select_free_rvs,
)

# A variable with more values than this is treated as one latent value per observation.
_MAX_PARAMETER_SIZE = 16


class ModelGraph:
    """The terms of a model's log density, without the priors of fields and scales.

    They are functions of `inputs`: the fields and the `latents` themselves, and the
    other free variables in their unconstrained forms.
    """

    def __init__(self, model: pm.Model) -> None:
        self.model = model
        fields = select_free_rvs(model, FieldPriorRV | PlaneFieldRV)
        scales = select_free_rvs(model, SmoothnessScaleRV)
        self.latents = [
            rv
            for rv in select_free_rvs(model, FieldDensityRV)
            if rv.owner.op.distribution.has_latent_coordinates
        ]
        self._transforms = model.rvs_to_transforms | dict.fromkeys(
            fields + self.latents
        )
        self._transforms |= dict.fromkeys(scales, transforms.log)
        self.starts = compute_initial_values(model, self._transforms)
        self._values = model.rvs_to_values | {
            rv: (rv if self._transforms[rv] is None else model.rvs_to_values[rv]).type()
            for rv in model.free_RVs
        }
        # Differences of the gradient need double precision, whatever the model's.
        self.inputs = {
            rv: pt.tensor(
                dtype=x.dtype.name.replace("float32", "float64"), shape=x.shape
            )
            for rv, x in self.starts.items()
        }
        self.others = [
            rv
            for rv in model.free_RVs
            if rv not in fields + scales + self.latents and rv.dtype.startswith("float")
        ]
        # The variables that the coordinates of fields and latents may condition on.
        self.parameters = [
            rv
            for rv in self.others
            if self.starts[rv].size <= _MAX_PARAMETER_SIZE
            and not count_inputs([rv], fields + self.latents)
        ]

    @cached_property
    def terms(self) -> dict[TensorVariable, TensorVariable]:
        """The total of each variable's log density, and of each potential."""
        model, priors = self.model, FieldPriorRV | PlaneFieldRV | SmoothnessScaleRV
        rvs = [rv for rv in model.basic_RVs if not isinstance(rv.owner.op, priors)]
        mappings = {
            "rvs_to_values": self._values,
            "rvs_to_transforms": self._transforms,
        }
        logps = transformed_conditional_logp(rvs, **mappings) if rvs else []
        totals = [as_tensor(x, "logp").sum() for x in logps]
        totals += [as_tensor(x, "potential").sum() for x in model.potentials]
        return dict(zip(rvs + model.potentials, self.express(totals), strict=True))

    def express(self, expressions: Sequence[Any]) -> list[TensorVariable]:
        """Return expressions in the model's variables as functions of `inputs`."""
        replaced = replace_rvs_by_values(
            expressions, rvs_to_values=self._values, rvs_to_transforms=self._transforms
        )
        substitutes = {
            self._values[rv]: x
            if isinstance(self._values[rv], TensorVariable)
            else self._values[rv].type.filter_variable(x.astype(rv.dtype))
            for rv, x in self.inputs.items()
        }
        rebuilt = clone_replace(replaced, substitutes, rebuild_strict=False)
        return [_lower(x) for x in rebuilt]

    def select_inputs(self, rvs: Sequence[Any], graphs: Sequence[Any]) -> list[Any]:
        """Return those of `rvs` that the `graphs` are computed from."""
        used = set(ancestors(graphs))
        return [rv for rv in rvs if self.inputs[rv] in used]


class VectorFunction:
    """An expression as a function of one vector, with other variables at `starts`."""

    def __init__(self, graph: ModelGraph, output: Any, rvs: Sequence[Any]) -> None:
        offsets = np.cumsum([0, *(graph.starts[rv].size for rv in rvs)])
        self.slices = {
            rv: slice(*ends) for rv, ends in zip(rvs, pairwise(offsets), strict=True)
        }
        self.inputs = {rv: graph.inputs[rv] for rv in rvs}
        starts = [graph.starts[rv] for rv in rvs]
        self.start = np.concatenate([[], *starts], axis=None, dtype=float)
        fixed = {x: graph.starts[rv] for rv, x in graph.inputs.items() if rv not in rvs}
        self.output = _simplify_graph(output, fixed)

    def split(self, vector: Array) -> list[Array]:
        return [
            vector[self.slices[rv]].reshape(x.type.shape)
            for rv, x in self.inputs.items()
        ]

    def compile(self, outputs: Any) -> Callable[[Array], Any]:
        function = compile_quickly(list(self.inputs.values()), outputs)
        return lambda vector: function(*self.split(vector))

    def evaluate(self, vector: Array) -> tuple[float, Array]:
        """Return the value and the gradient, or -inf and NaN unless they are finite."""
        value, *gradients = self._value_and_gradient(vector)
        gradient = np.concatenate(gradients, axis=None, dtype=float)
        if np.isfinite(value) and np.isfinite(gradient).all():
            return float(value), gradient
        return -np.inf, np.full(gradient.size, np.nan)

    @cached_property
    def _value_and_gradient(self) -> Callable[[Array], list[Array]]:
        inputs = list(self.inputs.values())
        try:
            gradients: Any = pt.grad(self.output, inputs, disconnected_inputs="ignore")
        except (NullTypeGradError, NotImplementedError) as error:
            raise ConvergenceError("The likelihood has no gradient.") from error
        return self.compile([self.output, *gradients])


def compute_initial_values(model: pm.Model, rv_transforms: Any) -> dict[Any, Array]:
    expressions = make_initial_point_expression(
        free_rvs=model.free_RVs,
        rvs_to_transforms=rv_transforms,
        initval_strategies=model.rvs_to_initial_values,
        return_transformed=True,
    )
    starts = compile_quickly([], [_lower(x) for x in expressions])()
    return dict(zip(model.free_RVs, starts, strict=True))


def add_terms(terms: Any) -> TensorVariable:
    return pt.add(pt.constant(0.0, dtype="float64"), *terms)


def count_inputs(graphs: Sequence[Any], variables: Sequence[Any]) -> int:
    """Return how many of `variables` the `graphs` are computed from."""
    return len(set(ancestors(graphs)).intersection(variables).difference(graphs))


def _lower(expression: Any) -> Any:
    """Return an expression without the labelled tensors of `pymc.dims`."""
    tensor = pt.as_tensor(expression, allow_xtensor_conversion=True)
    if not any(hasattr(x.type, "dims") for x in ancestors([tensor])):
        return tensor
    return rewrite_graph(tensor, include=["lower_xtensor"], clone=False)


def _simplify_graph(output: Any, fixed_values: dict[Any, Array]) -> Any:
    """Fold everything that depends on the data alone. Other rewrites are too slow."""
    data = [x for x in graph_inputs([output]) if isinstance(x, TensorSharedVariable)]
    fixed_values = fixed_values | {x: x.get_value(borrow=True) for x in data}
    constants = {x: x.type.filter_variable(value) for x, value in fixed_values.items()}
    graph = FunctionGraph(outputs=[clone_replace(output, constants)], clone=False)
    in2out(use_total, local_check_parameter_to_ninf_switch).rewrite(graph)
    in2out(unconditional_constant_folding).rewrite(graph)
    MergeOptimizer().rewrite(graph)
    return graph.outputs[0]
