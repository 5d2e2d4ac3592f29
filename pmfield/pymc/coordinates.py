"""Give each model its own coordinates, and never change what a point means.

A transform reads its coordinates from a plan, which `preconditioning` computes from the
whole model when PyMC first needs it. New data or new terms need a new plan, but a user
may still hold a point in the old coordinates, such as a result of `pm.find_MAP`. So a
variable keeps all its plans, and the coordinates of plan k are centred on k times a
large offset. A point thereby says which plan it belongs to, and an inference stays with
the plan of its initial point. The plan affects speed, and never the posterior.
"""

import copy
import zlib
from abc import abstractmethod
from functools import wraps
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.initial_point import initial_point_rewrites_db
from pymc.logprob.rewriting import logprob_rewrites_db
from pymc.logprob.transforms import Transform
from pymc.pytensorf import floatX
from pytensor.conditional.op import ifelse
from pytensor.gradient import disconnected_grad
from pytensor.graph import FunctionGraph, Variable
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import TensorVariable
from pytensor.tensor.sharedvar import TensorSharedVariable

from pmfield.kernels.compile import Array
from pmfield.pymc.arguments import as_tensor, is_known
from pmfield.pymc.plane.variables import PlaneFieldRV
from pmfield.pymc.poisson import match_observed_total
from pmfield.pymc.preconditioning.plan import Conditions, Plan, plan_coordinates
from pmfield.pymc.row_data import attach_row_data, split_row_data
from pmfield.pymc.variables import FieldDensityRV, FieldPriorRV

# The offset between plans is the machine epsilon to this power: 2e6, or 600 in single
# precision. No chain strays half as far, and the coordinates keep most of their digits.
_OFFSET_EXPONENT = -0.4


class Coordinates:
    """The plans that one model uses now."""

    def __init__(self, model: pm.Model) -> None:
        self.model = model
        self.plan_indices: dict[TensorVariable, int] = {}
        self.tables: dict[TensorVariable, Any] = {}  # A row for each plan.
        self._fingerprint: Any = None

    def refresh(self) -> None:
        """Plan for the model as it is now, if its data or its terms have changed."""
        if (fingerprint := _compute_fingerprint(self.model)) == self._fingerprint:
            return
        for rv, plan in _plan_transforms(self.model).items():
            plans = self.model.rvs_to_transforms[rv].plans
            if plan not in plans:
                plans.append(plan)
            self.plan_indices[rv] = plans.index(plan)
            width = max(x.table.size for x in plans)
            rows = np.array([np.pad(x.table, (0, width - x.table.size)) for x in plans])
            if isinstance(self.tables.get(rv), TensorSharedVariable):
                self.tables[rv].set_value(rows, borrow=True)
            else:
                # If the data can change, compiled functions must see the later plans.
                # Otherwise a constant is better, since nutpie compiles it faster.
                create_table: Any = pytensor.shared if fingerprint[1] else pt.constant
                self.tables[rv] = create_table(rows, name=_get_table_name(rv))
        self._fingerprint = fingerprint


class PlannedTransform(Transform):
    """A transform that follows a plan, once a model has bound it to a variable."""

    coordinates: Coordinates | None = None
    rv: TensorVariable
    plans: list[Plan]  # The copies of a model share this list.
    default_table: Array  # The table to use outside a model.

    @abstractmethod
    def whiten(self, table: Any, conditioning: Any, value: Any, inputs: Any) -> Any:
        """Return the coordinates of `value`. `inputs` are those of the variable."""

    @abstractmethod
    def unwhiten(self, table: Any, conditioning: Any, z: Any, inputs: Any) -> Any:
        """Return the value at the coordinates z, and the log Jacobian."""

    def forward(self, value: Any, *inputs: Any) -> TensorVariable:
        value, attached = split_row_data(pt.as_tensor(value))
        if "coordinates" in attached:
            return floatX(attached["coordinates"])
        table, offset = self.default_table, 0.0
        conditioning: Any = np.empty(0)
        if self.coordinates is not None:
            self.coordinates.refresh()
            index = self.coordinates.plan_indices[self.rv]
            plan, offset = self.plans[index], index * _get_plan_offset(self.rv)
            table = plan.table
            conditioning = self._build_conditioning(plan.conditions, inputs)
        if (z := attached.get("centred_coordinates")) is None:
            z = self.whiten(table, conditioning, value, inputs)
        return floatX(z + offset)

    def backward(self, value: Any, *inputs: Any) -> TensorVariable:
        result = floatX(self._unwhiten_by_plan(value, inputs)[0])
        if isinstance(value, Variable) or is_known(result):
            return result
        # These are `initvals`, which PyMC maps back and then forward again. It allows
        # no other variables in between, so the coordinates bypass the maps.
        placeholder = np.full((1,) * result.ndim, np.nan, result.dtype)
        return attach_row_data(placeholder, {"coordinates": value})

    def log_jac_det(self, value: Any, *inputs: Any) -> TensorVariable:
        return self._unwhiten_by_plan(value, inputs)[1]

    def _unwhiten_by_plan(self, value: Any, inputs: Any) -> Any:
        z = pt.as_tensor(value).astype("float64")
        if self.coordinates is None:
            return self.unwhiten(self.default_table, np.empty(0), z, inputs)
        if self.rv not in self.coordinates.tables:
            self.coordinates.refresh()
        tables = self.coordinates.tables[self.rv]
        latest = self.plans[self.coordinates.plan_indices[self.rv]]
        conditioning: Any = self._build_conditioning(latest.conditions, inputs)
        if tables.type.shape[0] == 1:
            table = pt.constant(latest.table, name=tables.name)
            return self.unwhiten(table, conditioning, z, inputs)
        offset = _get_plan_offset(self.rv)
        index = pt.round(disconnected_grad(z).ravel()[0] / offset).astype("int64")
        # A copy of the model may lack some variables, or order its fields otherwise.
        names = {rv.name for rv in self.coordinates.model.free_RVs}
        names -= set(latest.conditions.later_fields)
        for k, conditions in enumerate(plan.conditions for plan in self.plans):
            is_available = names >= {*conditions.parameters, *conditions.earlier_fields}
            is_available &= {*conditions.later_fields} <= {
                *latest.conditions.later_fields
            }
            if conditions != latest.conditions and is_available:
                earlier = self._build_conditioning(conditions, inputs)
                conditioning = ifelse(pt.eq(index, k), earlier, conditioning)
        table = tables[index % tables.shape[0]]
        return self.unwhiten(table, conditioning, z - index * offset, inputs)

    def _build_conditioning(
        self, conditions: Conditions, inputs: Any
    ) -> TensorVariable:
        """Return the values that the coordinates condition on, as one vector."""
        assert self.coordinates is not None
        model = self.coordinates.model
        later_fields, rvs, earlier_fields = (
            [model.named_vars[name] for name in names] for names in conditions
        )
        if outputs := inputs and getattr(inputs[0].tag, "starts", None):
            starts = dict(zip(model.free_RVs, outputs, strict=True))
            ells = [_get_rv_inputs(starts[rv])[-1] for rv in later_fields]
            fields = [starts[rv] for rv in earlier_fields]
            parameters = [
                _unconstrain(starts[rv], model.rvs_to_transforms[rv]) for rv in rvs
            ]
        else:
            ells = model.replace_rvs_by_values(
                [rv.owner.inputs[-1] for rv in later_fields]
            )
            fields = model.replace_rvs_by_values(earlier_fields)
            parameters = [model.rvs_to_values[rv] for rv in rvs]
        scales = [pt.log(ell).mean() for ell in ells]
        parts = [as_tensor(x, "").ravel() for x in (*scales, *parameters, *fields)]
        return pt.concatenate(parts) if parts else pt.constant(np.empty(0))


def build_default_start(value: Any, coordinate_shape: tuple[Any, ...]) -> Any:
    """Mark an initial `value`, so that a `PlannedTransform` starts at its origin."""
    return attach_row_data(value, {"centred_coordinates": pt.zeros(coordinate_shape)})


def guide_data(model: pm.Model) -> dict[str, Array]:
    """Compute the sampling coordinates for a model's present data.

    `pm.sample` does this by itself. It is needed only to reuse a model that nutpie has
    compiled, as in ``compiled.with_data(**data, **guide_data(model))``.

    Parameters
    ----------
    model : pymc.Model
        The model, after `pm.set_data`.

    Returns
    -------
    dict of str to ndarray
        A table for each field and smoothness scale, by the name of its shared variable.

    Examples
    --------
    >>> import pymc as pm
    >>> from pmfield.pymc import guide_data
    >>> with pm.Model() as model:
    ...     ell = pmf.SmoothnessScale("ell", grid=pmf.Grid(0, 1, 8))
    >>> list(guide_data(model))
    ['ell_guide__']
    """
    plans = _plan_transforms(model)
    return {_get_table_name(rv): plan.table[None] for rv, plan in plans.items()}


def _plan_transforms(model: pm.Model) -> dict[TensorVariable, Plan]:
    return {
        rv: plan
        for rv, plan in plan_coordinates(model).items()
        if isinstance(model.rvs_to_transforms[rv], PlannedTransform)
    }


def _get_plan_offset(rv: TensorVariable) -> np.float64:
    return np.float64(round(np.finfo(rv.dtype).eps ** _OFFSET_EXPONENT))


def _get_table_name(rv: TensorVariable) -> str:
    return f"{rv.name}_guide__"


def _compute_fingerprint(model: pm.Model) -> Any:
    """Return the number of the model's terms, and a checksum of each of its data."""
    terms = [*model.basic_RVs, *model.potentials]
    guides = [getattr(rv.owner.op, "guide", None) for rv in model.free_RVs]
    roots = [
        *terms,
        *model.rvs_to_values.values(),
        *(g for g in guides if g is not None),
    ]
    data = [x for x in graph_inputs(roots) if isinstance(x, TensorSharedVariable)]
    return len(terms), [zlib.crc32(x.get_value(borrow=True).tobytes()) for x in data]


def _unconstrain(start: TensorVariable, transform: Transform | None) -> Any:
    if transform is None:
        return start
    return transform.forward(start, *_get_rv_inputs(start))


def _get_rv_inputs(start: TensorVariable) -> list[Any]:
    """Return the inputs of the random variable that an initial value belongs to."""
    return start.owner.inputs[0].owner.inputs


def _wrap_create_value_var(create_value_var: Any) -> Any:
    """Make a model bind its own copy of each `PlannedTransform` that it is given.

    PyMC does not tell a transform which model it is in, and shares it between the
    copies that `pm.observe`, `pm.do` and `freeze_dims_and_data` make. This one method
    sees every variable of every model, so it also lets the default total of
    `FieldCounts` follow new observations. Other variables are not changed.
    """

    @wraps(create_value_var)
    def create_and_bind(self: pm.Model, rv_var: Any, **kwargs: Any) -> Any:
        value = create_value_var(self, rv_var, **kwargs)
        if isinstance(transform := self.rvs_to_transforms[rv_var], PlannedTransform):
            if "pmfield_coordinates" not in vars(root := self.root):
                root.pmfield_coordinates = Coordinates(root)
            bound_transform = copy.copy(transform)
            bound_transform.coordinates = root.pmfield_coordinates
            bound_transform.rv = rv_var
            bound_transform.plans = getattr(transform, "plans", [])
            self.rvs_to_transforms[rv_var] = value.tag.transform = bound_transform
        if rv_var not in self.free_RVs:
            match_observed_total(rv_var, value)
        return value

    return create_and_bind


class _AddTableInputs(GraphRewriter):
    """Declare the tables as inputs of the log density, since a transform can add none.

    As a parameter of its variable, a table would count as changed data in predictions.
    """

    def apply(self, fgraph: FunctionGraph) -> None:
        transforms = [getattr(x.tag, "transform", None) for x in fgraph.inputs]
        planned = [t for t in transforms if isinstance(t, PlannedTransform)]
        for coordinates in {t.coordinates for t in planned if t.coordinates}:
            coordinates.refresh()
            for table in coordinates.tables.values():
                if isinstance(table, TensorSharedVariable):
                    fgraph.add_input(table)


class _ShareInitialValues(GraphRewriter):
    """Let a transform find the other variables' initial values."""

    def apply(self, fgraph: FunctionGraph) -> None:
        for x in fgraph.outputs:
            node = x.owner.inputs[0].owner
            if isinstance(node.op, FieldPriorRV | PlaneFieldRV | FieldDensityRV):
                node.inputs[0].tag.starts = list(fgraph.outputs)


pm.Model.create_value_var = _wrap_create_value_var(pm.Model.create_value_var)  # type: ignore[method-assign]
logprob_rewrites_db.register(
    "add_table_inputs", _AddTableInputs(), "basic", position="last"
)
initial_point_rewrites_db.register(
    "share_initial_values", _ShareInitialValues(), "basic", position="last"
)
