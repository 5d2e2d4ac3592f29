"""The solved models of a fit, each at the prior variances that carry weight."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pmfield.inference.solver import Model
from pmfield.kernels.compile import Array


class Component(NamedTuple):
    """One model, solved at one prior variance of its field."""

    model: Model
    log_prior_variance: float
    # Of its family, model and prior variance, less the Occam term of a fitted base.
    log_prior: float
    penalized_log_likelihood: float  # The log likelihood less the kinetic term.
    occam: float
    log_density: Array  # At the mode.

    @property
    def log_weight(self) -> float:
        """The log of prior times evidence, up to the likelihood's constant."""
        return self.log_prior + self.penalized_log_likelihood - self.occam

    @property
    def relative_ell(self) -> float:
        """The smoothness scale, in units of the model's axis."""
        return math.exp(-self.log_prior_variance / (2 * self.model.prior.order - 1))

    @property
    def ell(self) -> float:
        """The smoothness scale in the data's units, or NaN on a transformed axis."""
        return self.relative_ell * self.model.unit


@dataclass(frozen=True, eq=False)
class Components:
    """C components as columns. Each `Component` is created on first use."""

    models: Sequence[Model]
    orders: list[int]  # Of the models.
    model_indices: NDArray[np.intp]  # (C,)
    log_prior_variances: Array
    log_priors: Array
    table: Array  # (C, 2 + G): the rows of `Solver.scan`.

    @property
    def occam_terms(self) -> Array:
        return self.table[:, 1]

    @property
    def log_densities(self) -> Array:
        return self.table[:, 2:]

    @property
    def log_weights(self) -> Array:
        return self.log_priors + self.table[:, 0] - self.occam_terms

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int | np.intp) -> Component:
        return self._rows[index]

    def __iter__(self) -> Iterator[Component]:
        return iter(self._rows)

    @cached_property
    def _rows(self) -> list[Component]:
        models = [self.models[index] for index in self.model_indices.tolist()]
        columns = self.log_prior_variances, self.log_priors, *self.table[:, :2].T
        scalars = [column.tolist() for column in columns]
        return list(map(Component, models, *scalars, self.log_densities, strict=True))


def stack_components(components: Iterable[Component]) -> Components:
    owners, log_variances, log_priors, *table_columns = zip(*components, strict=True)
    models = list(dict.fromkeys(owners))
    return Components(
        models,
        [model.prior.order for model in models],
        np.array([models.index(model) for model in owners]),
        np.array(log_variances),
        np.array(log_priors),
        np.ascontiguousarray(np.column_stack(table_columns)),
    )
