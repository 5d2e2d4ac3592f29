"""Reduce a joint fit so that it holds no row of the data."""

from dataclasses import replace
from functools import partial

import numpy as np

from pmfield.bivariate.axes import Axis
from pmfield.bivariate.bases.base import Base
from pmfield.bivariate.bases.curve import Curve
from pmfield.bivariate.bases.mixture import Mixture
from pmfield.bivariate.inference import JointContents
from pmfield.bivariate.margin import Margin
from pmfield.core.density import Density
from pmfield.data.observations import Observations
from pmfield.results.fit import Fit
from pmfield.univariate.row_removal import MIN_SHARING_ROWS, move_knots, snap

_RESOLUTION = 0.25  # In latent sds, of a parameter that a few rows determine.


def remove_rows(contents: JointContents) -> JointContents:
    """Return contents to encode. Their bases still refer to the old margins."""
    average = contents.average
    (x_axis, x_margin), (y_axis, y_margin) = map(
        _coarsen_axis, contents.axes.pair, average.margins, strict=True
    )
    components = [
        replace(component, base=_coarsen_base(component.base, contents.size))
        for component in average.components
    ]
    x, y = (column._replace(observations=Observations()) for column in contents.columns)
    return contents._replace(
        average=replace(average, components=components, margins=(x_margin, y_margin)),
        axes=contents.axes._replace(pair=(x_axis, y_axis)),
        columns=(x, y),
        plotted_points=np.empty((2, 0)),
    )


def _coarsen_axis(axis: Axis, margin: Margin) -> tuple[Axis, Margin]:
    density, scale = move_knots(axis.density), axis.scale
    if axis.is_rank_based:  # Its scale is the difference of two rows.
        scale = float(np.exp2(np.round(np.log2(scale))))
        knots, tails = (axis.scale / scale * a for a in (density.knots, density.tails))
        density = Density(knots, density.logs, tails, density.periodic)
    else:
        rows = np.arange(len(margin.log_ratios))
        log_ratios = margin.interpolate_log_ratios(density.knots, rows)
        margin = replace(margin, draw_log_ratios=partial(np.asarray, log_ratios))
    column = None if axis.column is None else Fit(axis.column._remove_rows())
    return replace(axis, density=density, scale=scale, column=column), margin


def _coarsen_base(base: Base, size: float) -> Base:
    if isinstance(base, Curve) and not base.periodic[0]:
        # The domain extends a fixed distance beyond the extreme rows.
        return replace(
            base, domain=snap(base.domain, _RESOLUTION * (1 + abs(base.domain) / 8))
        )
    if not isinstance(base, Mixture):
        return base
    # A normal that holds a few rows is centred on them, so it is moved and widened.
    ellipses = base.ellipses.copy()
    is_small = ellipses[:, 0] * size < MIN_SHARING_ROWS
    ellipses[is_small, 1:3] = snap(ellipses[is_small, 1:3], _RESOLUTION)
    sds = np.maximum(ellipses[is_small, 3::2], _RESOLUTION)
    ellipses[is_small, 3::2] = snap(sds, sds / 2)
    ellipses[is_small, 4] = snap(ellipses[is_small, 4], _RESOLUTION)
    return replace(base, ellipses=ellipses)
