"""A model's log density without its fields' priors, as a function of one vector."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from pytensor.graph import Apply, Constant, FunctionGraph, node_rewriter
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from pytensor.tensor.special import LogSoftmax, Softmax
from scipy.optimize import minimize

from pmfield.kernels.compile import Array
from pmfield.kernels.pymc.lattice import get_cell_fractions
from pmfield.pymc import ops
from pmfield.pymc.arguments import evaluate
from pmfield.pymc.preconditioning.graph import (
    ModelGraph,
    VectorFunction,
    add_terms,
    count_inputs,
)
from pmfield.pymc.preconditioning.latent_sites import LatentSites
from pmfield.pymc.variables import FieldPriorRV, get_lattice, select_free_rvs

_LATENT_ITERATIONS = 50  # The latent values need only be roughly right.
_CELL_STEP = 1e-5  # For finite differences of the gradient in a cell of a field.


class ModelLikelihood:
    """The vector holds the `parameters`, unconstrained, and then the cells of `fields`.

    Each field's coordinates may depend on the earlier fields, so single fields come
    before batches. The values of a latent `FieldDensity` are integrated out, by their
    `sites`. Other latent values are optimised once, with flat fields, and then fixed,
    because at a joint mode they and their density would collapse into spikes.
    """

    def __init__(self, graph: ModelGraph, sites: dict[Any, LatentSites]) -> None:
        fields = select_free_rvs(graph.model, FieldPriorRV)
        self.has_latent_sites = bool(sites)
        terms = [term for rv, term in graph.terms.items() if rv not in graph.latents]
        centres: dict[Any, Any] = {}
        for rv, latent_sites in sites.items():
            term, centres[graph.inputs[rv]] = latent_sites.integrate_out(graph, rv)
            terms.append(term)
        field_terms = [term for term in terms if graph.select_inputs(fields, [term])]
        coupled_rvs = graph.select_inputs(graph.others, field_terms)
        self.parameters = [rv for rv in coupled_rvs if rv in graph.parameters]
        self.fields = sorted(
            fields,
            key=lambda rv: (
                count_inputs([rv], fields),
                graph.starts[rv][..., 0].size,
                rv.name,
            ),
        )
        latents = [rv for rv in coupled_rvs if rv not in self.parameters]
        self._function = function = VectorFunction(
            graph,
            clone_replace(add_terms(terms), centres),
            [*self.parameters, *self.fields, *latents],
        )
        rewritten = FunctionGraph(outputs=[function.output], clone=False)
        in2out(_move_edge_weights_to_centres, ignore_newtrees=True).rewrite(rewritten)
        self._logp = function.output = rewritten.outputs[0]
        self.slices = function.slices
        self.parameter_count = int(self.slices[self.fields[0]].start)
        self.start, self._initial_latents = np.split(
            function.start, [self.slices[self.fields[-1]].stop]
        )
        self.start[self.parameter_count :] = 0.0

    def evaluate(self, point: Array) -> tuple[float, Array]:
        """Return the value and the gradient, or -inf and NaN if either is not finite.

        Each field is normalised first, so its constant has no effect.
        """
        point = point.copy()
        masses = {}
        for rv in self.fields:
            rows = self.get_rows(point, rv)
            fractions = get_lattice(rv).cell_fractions
            rows += np.logaddexp.reduce(np.log(fractions) - rows, axis=1, keepdims=True)
            masses[rv] = np.exp(-rows) * fractions
        value, gradient = self._function.evaluate(np.r_[point, self._latents])
        for rv in self.fields:
            rows = self.get_rows(gradient, rv)
            rows -= rows.sum(axis=1, keepdims=True) * masses[rv]
        return value, gradient[: point.size]

    def compute_information(
        self, point: Array, gradient: Array, parameter_steps: Array
    ) -> Array:
        """Return minus the Hessian at `point`, by finite differences of `gradient`."""

        def differentiate(indices: int | np.ndarray, step: float = _CELL_STEP) -> Array:
            perturbed = point.copy()
            perturbed[indices] += step
            return (gradient - self.evaluate(perturbed)[1]) / step

        result = np.zeros((point.size, point.size))
        parameter_count = self.parameter_count
        for index, step in enumerate(parameter_steps):
            # Beside a boundary of the support, only one side is finite.
            sides = [differentiate(index, step), differentiate(index, -step)]
            result[index] = np.ma.masked_invalid(sides).mean(axis=0).filled(np.nan)

        # If the fields of the last batch do not interact, as with groups, one
        # evaluation can perturb the same cell in all of them.
        batch = self.get_rows(np.arange(point.size), self.fields[-1])
        batch_start = batch[0, 0]
        response = np.abs(differentiate(batch[0, ::2]))
        is_separable = (
            len(batch) > 1 and response[batch[1:]].max() <= 1e-6 * response.max()
        )
        for index in range(
            parameter_count, batch_start if is_separable else point.size
        ):
            result[index] = differentiate(index)
        if is_separable:
            for indices in batch.T:
                result[indices[:, None], batch] = differentiate(indices)[batch]
        for split in batch_start, parameter_count:
            result[split:, :split] = result[:split, split:].T
        return (result + result.T) / 2

    def get_later_fields(self, field: TensorVariable) -> list[TensorVariable]:
        """Return the later fields whose ell the coordinates of `field` may use."""
        later_fields = self.fields[self.fields.index(field) + 1 :]
        return [rv for rv in later_fields if not count_inputs([rv], self.fields)]

    def get_rows(self, vector: np.ndarray, rv: TensorVariable) -> np.ndarray:
        """Return a view of the part of `vector` for `rv`, with a row for each field."""
        return vector[self.slices[rv]].reshape(-1, get_lattice(rv).grid.cells)

    def compute_log_masses(self, point: Array) -> list[Array]:
        """Return the cells' log masses, up to a constant, in each density of the model.

        Each result is (rows, G). A field that enters no recognisable density counts as
        one itself.
        """
        results = self._log_mass_function(np.r_[point, self._latents])
        return [logs.reshape(-1, logs.shape[-1]) for logs in results]

    @property
    def has_tilted_field(self) -> bool:
        return any(x.owner and x.owner.op == ops.tilt for x in ancestors([self._logp]))

    @cached_property
    def _log_mass_function(self) -> Callable[..., list[Array]]:
        outputs = []
        for node in FunctionGraph(outputs=[self._logp], clone=False).toposort():
            if node.op in (ops.knot_heights, ops.weighted_heights):
                fractions = get_cell_fractions(np.array(evaluate(node.inputs[0])))
                outputs.append(np.log(fractions) - node.inputs[1])
            elif isinstance(node.op, Softmax | LogSoftmax):
                outputs.append(node.inputs[0])
        outputs += [
            np.log(get_lattice(rv).cell_fractions) - self._function.inputs[rv]
            for rv in self.fields
            if not count_inputs(outputs, [self._function.inputs[rv]])
        ]
        return self._function.compile(outputs)

    @cached_property
    def _latents(self) -> Array:
        def compute_loss(latents: Array) -> tuple[float, Array]:
            value, gradient = self._function.evaluate(np.r_[self.start, latents])
            # Where the loss is infinite, L-BFGS-B rejects the step by its value.
            return -value, -np.nan_to_num(gradient[self.start.size :])

        if not self._initial_latents.size:
            return self._initial_latents
        return minimize(
            compute_loss,
            self._initial_latents,
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": _LATENT_ITERATIONS},
        ).x


@node_rewriter([ops.WeightedHeights])
def _move_edge_weights_to_centres(fgraph: FunctionGraph, node: Apply) -> Any:
    """Approximate an interpolated likelihood by that of counts in the cells.

    The height of an edge is close to that of its higher neighbour, so its weight is
    divided in proportion to the weights of the two centres.
    """
    layout, fields, weights = node.inputs
    if not isinstance(weights, Constant):
        return None
    edges, centres = weights.data[:, ::2], weights.data[:, 1::2]
    magnitudes = np.abs(centres) + 1e-9
    left_fractions = magnitudes[:, :-1] / (magnitudes[:, :-1] + magnitudes[:, 1:])
    counts = np.zeros(weights.data.shape)
    counts[:, 1::2] = centres
    counts[:, 1:-2:2] += left_fractions * edges[:, 1:-1]
    counts[:, 3::2] += (1 - left_fractions) * edges[:, 1:-1]
    counts[:, [1, -2]] += edges[:, [0, -1]]
    return node.op(layout, fields, counts)
