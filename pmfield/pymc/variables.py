"""The random variables of a field, of its smoothness scale and of its density."""

from typing import Any

import pymc as pm
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.pytensorf import floatX, normalize_rng_param
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.utils import normalize_size_param

from pmfield.pymc.field_distribution import FieldDistribution
from pmfield.pymc.hyperprior import Hyperprior
from pmfield.pymc.lattice import Lattice
from pmfield.pymc.scalar_distribution import ScalarRV


class FieldPriorRV(SymbolicRandomVariable):
    """`guide` holds the user's counts, if any. See `FieldPrior`."""

    name = "field_prior"
    extended_signature = "[rng],[size],()->[rng],(n)"
    _print_name = ("FieldPrior", "\\operatorname{FieldPrior}")
    lattice: Lattice
    guide: TensorVariable | None

    @classmethod
    def rv_op(
        cls,
        ell: Any,
        *,
        lattice: Lattice,
        guide: Any,
        size: Any = None,
        rng: Any = None,
    ) -> Any:
        rng = normalize_rng_param(rng)
        size = normalize_size_param(size)
        inner_ell = ell.type()
        batch = tuple(inner_ell.shape if rv_size_is_none(size) else size)
        next_rng, fields = lattice.draw_prior(inner_ell, batch, rng)
        op = cls([rng, size, inner_ell], [next_rng, floatX(fields)])
        op.lattice, op.guide = lattice, guide
        return op(rng, size, ell)

    def rebuild_rv(self, *args: Any, **kwargs: Any) -> Any:
        return self.rv_op(*args, lattice=self.lattice, guide=self.guide, **kwargs)


class SmoothnessScaleRV(ScalarRV):
    name = "smoothness_scale"
    distribution: Hyperprior
    _print_name = ("SmoothnessScale", "\\operatorname{SmoothnessScale}")


class FieldDensityRV(ScalarRV):
    name = "field_density"
    _print_name = ("FieldDensity", "\\operatorname{FieldDensity}")
    distribution: FieldDistribution


def get_lattice(field: Any) -> Lattice:
    return field.owner.op.lattice


def get_scale_cutoff(field: Any) -> float:
    """Return the cutoff of the prior on a field's ell. Only the default has one."""
    op = getattr(field.owner.inputs[-1].owner, "op", None)
    return op.distribution.cutoff if isinstance(op, SmoothnessScaleRV) else 0.0


def find_fields(variable: Any, op_type: Any = FieldPriorRV) -> list[Any]:
    """Return the fields that `variable` is computed from."""
    return [
        x for x in ancestors([variable]) if x.owner and isinstance(x.owner.op, op_type)
    ]


def select_free_rvs(model: pm.Model, op_type: Any) -> list[TensorVariable]:
    return [rv for rv in model.free_RVs if isinstance(rv.owner.op, op_type)]
