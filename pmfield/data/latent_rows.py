"""The data of a fit whose values are latent, with their selection and null."""

from typing import Any, NamedTuple

import numpy as np

from pmfield.data.effective_size import scale_to_kish_size
from pmfield.data.likelihood_kinds import Normal
from pmfield.data.likelihoods import Likelihoods
from pmfield.data.observations import Rows
from pmfield.data.selection import Selection
from pmfield.data.table import ObservationTable
from pmfield.data.ties.lattices import find_common_lattice
from pmfield.kernels.compile import Array


class LatentRows(NamedTuple):
    """Every input row, with the options that apply to latent values."""

    likelihoods: Likelihoods
    counts: Array  # They include the weights, and are 0 for the rows left out.
    selection: Selection | None = None
    null: float | None = None  # The position of a possible point mass.

    def select_used(self) -> LatentRows:
        if (is_used := self.counts > 0).all():
            return self
        return self._replace(
            likelihoods=self.likelihoods.select(is_used), counts=self.counts[is_used]
        )

    def pool_with(self, other: LatentRows) -> LatentRows:
        """Return the rows of both samples, with no null value."""
        first, second = self.likelihoods.kind, other.likelihoods.kind
        shared = {"points", "quantiles", "logits"} & set(first._fields)
        if type(first) is not type(second) or not all(
            np.array_equal(getattr(first, name), getattr(second, name))
            for name in shared
        ):
            raise ValueError("The two fits must have the same kind of likelihood.")
        if self.selection or other.selection:
            raise ValueError("Fits with a selection cannot be pooled.")
        arrays: Any = (
            a if name in shared else np.concatenate([a, b])
            for name, a, b in zip(first._fields, first, second, strict=True)
        )
        likelihoods = Likelihoods(type(first)(*arrays))
        return LatentRows(likelihoods, np.r_[self.counts, other.counts])

    def approximate_rows(self) -> Rows:
        """Return the used rows as raw estimates with normal errors."""
        likelihoods, counts, *_ = self.select_used()
        estimates, errors = likelihoods.estimate_values()
        return Rows(estimates, estimates, counts, errors)


def read_latent_rows(table: ObservationTable) -> tuple[LatentRows | None, float]:
    """Return the rows if each has a likelihood, and the step of any rounding."""
    likelihoods, step = table.likelihoods, 0.0
    if likelihoods is None and table.noise is not None:
        likelihoods, step = _convert_normal_noise(table)
    if likelihoods is None:
        return None, 0.0
    counts, weights = (
        np.ones(table.row_count) if column is None else column
        for column in (table.counts, table.weights)
    )
    if table.is_used is not None:
        counts = counts * table.is_used
    if not counts.any():
        return None, 0.0
    return LatentRows(likelihoods, scale_to_kish_size(weights, counts)), step


def _convert_normal_noise(table: ObservationTable) -> tuple[Likelihoods | None, float]:
    """Return None if the noise goes with intervals, limits, a circle or exact rows."""
    (response,) = table.responses
    assert table.noise is not None
    noise = table.select_used(table.noise)
    is_plain = response.upper is None and table.truncation is None
    if not (is_plain and noise.size and noise.all()) or response.support.periodic:
        return None, 0.0
    values, step = np.array(response.lower, float), 0.0
    size = noise.size if table.counts is None else table.counts.sum()
    if (distinct := np.unique(table.select_used(values))).size < size:
        step = lattice.step if (lattice := find_common_lattice(distinct)) else 0.0
    if step > noise.min():  # Finer rounding only adds to the variance of the error.
        return None, 0.0
    errors = np.hypot(table.noise, step / 12**0.5)
    return Likelihoods(Normal(values, errors), table.index), step
