"""`Likelihoods` as the observations of a `FieldDensity`.

The latent values are integrated out. Each row's probability is a fixed vector times the
masses of the triangles that `ConvolvedDensity` cuts the curve into.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pmfield.core.grid import Grid
from pmfield.data.latent_rows import LatentRows
from pmfield.data.likelihood_kinds import Kind, Table
from pmfield.data.likelihoods import Likelihoods, restrict_support
from pmfield.data.selection import apply_selection
from pmfield.kernels.compile import Array
from pmfield.kernels.density.likelihood import TINY
from pmfield.pymc.convolution import ConvolvedDensity
from pmfield.pymc.piecewise import PiecewiseDensity, get_origin
from pmfield.pymc.row_data import split_row_data
from pmfield.univariate.injections import read_selection
from pmfield.univariate.latent import build_latent_observations

# The keys of the row data that have a column for each triangle.
TRIANGLE_KEYS = "likelihoods", "detection"
_FRACTIONS = np.linspace(0, 1, 5)  # Of a piece, at which likelihoods are integrated.
_CONFLICTING_OPTIONS = "base", "loc", "scale", "noise", "truncation"


def read_likelihoods(
    rows: Likelihoods, selection: Any, grid: Grid, options: dict[str, Any]
) -> tuple[dict[str, TensorVariable], Any]:
    """Return the row data, and each row's raw estimate on the grid as its value."""
    conflicts = [key for key in _CONFLICTING_OPTIONS if options.get(key) is not None]
    if conflicts or grid.periodic:
        raise ValueError(
            f"Likelihoods cannot go with {', '.join(conflicts) or 'a periodic grid'}."
        )
    support = restrict_support(rows, grid.support)
    pieces = PiecewiseDensity.from_fields(pt.zeros(grid.cells), grid, True)
    knots = ConvolvedDensity.from_pieces(pieces, False).knots
    knots = get_origin(grid) + grid.length * knots
    likelihoods, row_data = _average_over_triangles(rows.kind, knots), {}
    latent = LatentRows(rows, np.ones(len(rows)), read_selection(selection, support))
    latent = build_latent_observations(latent, support)[1]
    if selection := latent.selection:
        assert isinstance(selection.probability, Table)
        (detection,) = _average_over_triangles(selection.probability, knots)
        likelihoods = apply_selection(selection, likelihoods, detection)
        row_data["detection"] = detection
    maxima = likelihoods.max(axis=1).clip(TINY)
    row_data |= {"likelihoods": likelihoods / maxima[:, None], "offset": np.log(maxima)}
    values = rows.estimate_values()[0].clip(grid.lower, grid.upper)
    if rows.index is not None:  # Labelled weights are matched to these labels.
        import pandas as pd

        values = pd.Series(values, rows.index)
    constants: dict[str, TensorVariable] = {
        key: pt.constant(array) for key, array in row_data.items()
    }
    constants["likelihoods"].tag.latent = latent
    return constants, values


def get_latent_rows(value: TensorVariable) -> LatentRows | None:
    """Return the rows behind an observed value, if it came from `Likelihoods`."""
    likelihoods = split_row_data(value)[1].get("likelihoods")
    return None if likelihoods is None else likelihoods.tag.latent


def compute_latent_logp(
    pieces: PiecewiseDensity, row: Any, row_data: dict[str, Any]
) -> TensorVariable:
    """Return the log probability of each row's data, given that it was detected."""
    triangles = ConvolvedDensity.from_pieces(pieces, False)
    probabilities = triangles.sum_triangles(row, row_data["likelihoods"])
    logs = pt.log(probabilities + TINY) + row_data["offset"]
    if "detection" in row_data:
        logs -= pt.log(triangles.masses @ row_data["detection"] + TINY)[row]
    return logs


def _average_over_triangles(kind: Kind, knots: Array) -> Array:
    """Return each row's mean likelihood under each falling, then rising triangle."""
    widths, part_count = np.diff(knots), _FRACTIONS.size - 1
    edges = np.append(knots[:-1, None] + np.outer(widths, _FRACTIONS[:-1]), knots[-1])
    integrals = kind.integrate(edges).reshape(-1, widths.size, part_count)
    rising = _FRACTIONS[1:] + _FRACTIONS[:-1]  # The height of a triangle of area 1.
    return np.hstack([integrals @ heights / widths for heights in (2 - rising, rising)])
