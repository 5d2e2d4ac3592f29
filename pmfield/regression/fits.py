"""Build an ordinary `Fit` for one row of covariates, or for an average over rows."""

from dataclasses import replace

import numpy as np

from pmfield.core.density import Density
from pmfield.core.draws import Draws
from pmfield.data.observations import Observations, TieModel
from pmfield.kernels.compile import Array
from pmfield.regression.contents import Contents
from pmfield.regression.draws import condition_on_survival, scale_atoms
from pmfield.regression.observations import (
    build_observations,
    find_identified_range,
    find_latent_rows,
    select_survivors,
)
from pmfield.regression.rows import RowBlock
from pmfield.results.fit import SUMMARY_DRAWS, Fit
from pmfield.univariate.catalogue import Settings
from pmfield.univariate.contents import Contents as FitContents

_EXTRAPOLATION_NOTE = "The covariates are outside the data, so this is extrapolated."
# Of an atom's mass. Any smaller jump of the smooth cdf is roundoff.
_MIN_POINT_MASS_FRACTION = 1e-3


def build_fit(
    contents: Contents,
    x: Array,
    weights: Array | None = None,
    *,
    rows: RowBlock | None = None,
    size: float = 0.0,
    is_group: bool = False,
    draw_count: int = SUMMARY_DRAWS,
    given: float = -np.inf,
    is_extrapolated: bool = False,
) -> Fit:
    """Return the weighted average over the rows of `x`, among values above `given`.

    `rows` are the fit's observations, and `size` is their effective number. Those of a
    group are all that was seen of it, so they set its identified range.
    """
    weights = np.ones(1) if weights is None else weights
    estimate, draws = contents.inference.distribution.draw(x, weights, draw_count)
    identified = contents.identified
    if rows is not None and rows.counts.size and is_group:
        identified = find_identified_range(rows)
    if given > contents.support.lower:
        size *= float(estimate.sf(given))
        estimate, draws = condition_on_survival(estimate, draws, given)
        rows = None if rows is None else select_survivors(rows, given)

    shared = contents.inference.tie_model
    observations, latent = Observations(), None
    tie_model = TieModel(
        shared.values,
        cells=shared.cells,
        finest_lattice=shared.finest_lattice,
        identified=np.array(identified),
    )
    if rows is not None and rows.counts.size:
        values, latent = estimate.atoms.values, find_latent_rows(rows)
        is_point_mass = (
            compute_point_mass_fractions(contents, estimate, values, x[0]) > 0.5
        )
        observations, tie_model = build_observations(
            rows, size, tie_model, values[is_point_mass]
        )
    is_extrapolated |= bool(contents.covariates.find_extrapolated(x).any())
    return Fit(
        FitContents(
            Density(
                estimate.knots, estimate.logs, estimate.tails, atoms=estimate.atoms
            ),
            replace(draws, quantizer=None),
            observations,
            Settings(),
            size,
            step=shared.step,
            notes=(_EXTRAPOLATION_NOTE,) * is_extrapolated,
            tie_model=tie_model,
            name=contents.name,
            quantizer=estimate.quantizer,
            is_extrapolated=is_extrapolated,
            has_full_sample=is_group,
            latent=latent,
        )
    )


def compute_point_mass_fractions(
    contents: Contents, estimate: Density, values: Array, x: Array
) -> Array:
    """Return the fraction of each atom at the row `x` that is not due to heaping."""
    if not values.size:
        return values
    points = np.r_[np.nextafter(values, -np.inf), values][:, None]
    cdf = contents.inference.distribution.evaluate("cdf", points, x[None], smooth=True)
    jumps = np.diff(cdf.reshape(2, -1), axis=0)[0]
    fractions = (jumps / np.maximum(estimate.atoms.mass_at(values), 1e-9)).clip(0, 1)
    return fractions * (fractions > _MIN_POINT_MASS_FRACTION)


def remove_heaps(
    contents: Contents, estimate: Density, draws: Draws, x: Array
) -> tuple[Density, Draws]:
    """Return the distribution at the row `x` before rounding and heaping."""
    fractions = compute_point_mass_fractions(contents, estimate, draws.atoms.values, x)
    return scale_atoms(estimate, draws, fractions)
