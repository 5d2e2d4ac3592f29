"""The distribution of one column: alone, or given the value of the other."""

import numpy as np

from pmfield.bivariate import integrals
from pmfield.bivariate.axes import Axis
from pmfield.bivariate.dequantizer import Dequantizer
from pmfield.bivariate.ensemble import Ensemble
from pmfield.bivariate.inference import JointContents
from pmfield.bivariate.margin import clip_quantiles, move_off_bounds
from pmfield.core.atoms import NO_ATOMS, Atoms
from pmfield.core.density import Density
from pmfield.core.draws import Draws
from pmfield.core.grid import Grid
from pmfield.data.observations import Observations, TieModel
from pmfield.data.support import Support
from pmfield.kernels.compile import Array
from pmfield.results.fit import Fit

NO_DRAWS = Ensemble(0, [])
_MIN_LOG_DENSITY = -600.0  # Relative to the maximum. Its exponential is still above 0.


def compute_latent_marginals(
    contents: JointContents, ensemble: Ensemble, index: int
) -> list[Density]:
    """Return the marginal on latent axis `index` of the estimate and of each draw."""
    knots = integrals.choose_marginal_knots(contents.average, index)
    axis = _create_identity_axis(contents.axes.pair[index])
    grid, knots = _build_grid(axis, knots, contents.size)
    logs = integrals.integrate_marginal(contents.average, ensemble, index, knots)
    return _normalize_curves(grid, logs)[0]


def compute_marginal(
    contents: JointContents, ensemble: Ensemble, index: int, observations: Observations
) -> Fit:
    """Return the marginal of the column on latent axis `index`, which is affine."""
    knots = integrals.choose_marginal_knots(contents.average, index)
    grid, knots = _build_grid(contents.axes.pair[index], knots, contents.size)
    logs = integrals.integrate_marginal(contents.average, ensemble, index, knots)
    return _create_fit(grid, logs, NO_ATOMS, observations)


def compute_conditional(
    contents: JointContents,
    ensemble: Ensemble,
    index: int,
    given: Array,
    marginals: list[Density],
) -> Fit:
    """Return the column on latent axis `index`, where the other has the value `given`.

    `marginals` are those of the estimate on both latent axes.
    """
    average = contents.average
    axis, other = contents.axes.pair[index], contents.axes.pair[1 - index]
    if cell := _find_cell(other, given, marginals[1 - index]):
        knots = integrals.choose_marginal_knots(average, index)
    else:
        position = float(Dequantizer(other, contents.size).locate(given))
        knots = integrals.choose_slice_knots(average, 1 - index, position)

    def evaluate(knots: Array) -> Array:
        if cell:
            return integrals.integrate_marginal(average, ensemble, index, knots, cell)
        points = integrals.stack_points(index, knots, np.full(knots.size, position))
        return np.vstack([average.logpdf(points), ensemble.logpdf(points)])

    if axis.column is None:
        grid, knots = _build_grid(axis, knots, contents.size)
        return _create_fit(grid, evaluate(knots), NO_ATOMS)

    grid, knots = _build_grid(_create_identity_axis(axis), knots, contents.size)
    curves, _ = _normalize_curves(grid, evaluate(knots))
    return _reweight_column(axis, curves, marginals[index], contents.size)


def _find_cell(axis: Axis, x: Array, marginal: Density) -> integrals.Interval | None:
    """Return the latent interval of a recorded value, if it has a probability."""
    if axis.column is None:
        return None
    mass = float(axis.column.pmf(x))
    if mass < 1e-9:
        return None
    offset = 1e-6 * (axis.column.step or axis.scale)
    center = axis.wrap(
        axis.to_recorded_quantiles(x + np.array([-offset, offset])).mean(keepdims=True)
    )
    quantiles = np.clip(center + np.array([-mass, mass]) / 2, 0, 1)
    lower, upper = marginal.ppf(quantiles.round(14))
    return lower, upper


def _reweight_column(
    axis: Axis, curves: list[Density], marginal: Density, size: float
) -> Fit:
    """Multiply a column's own fit by the ratio of latent `curves` to `marginal`."""
    column = axis.column
    assert column is not None

    def to_latent(quantiles: Array) -> Array:
        return marginal.ppf(clip_quantiles(axis.wrap(quantiles)))

    if axis.is_rank_based:
        x = axis.from_recorded_quantiles(marginal.cdf(curves[0].knots))
        x = np.union1d(x[column.atoms.mass_at(x) == 0], column.knots)
        grid, z = _build_grid(axis, axis.standardize(x), size)
        x = axis.unstandardize(z)
        latent = to_latent(axis.to_recorded_quantiles(x))
        shape = Density(column.knots, column.logs, column.tails, column.periodic)
        log_factors = shape.logpdf(x) - marginal.logpdf(latent)
    else:
        grid, latent = _build_grid(axis, curves[0].knots, size)
        log_factors = np.zeros(latent.size)
    logs = np.array([curve.logpdf(latent) for curve in curves]) + log_factors

    atoms = NO_ATOMS
    if (values := column.atoms.values).size:
        upper, cell_masses = axis.to_recorded_quantiles(values), column.pmf(values)
        cells = to_latent(upper - cell_masses), to_latent(upper - 1e-13)
        masses = np.array([curve.mass_between(*cells) for curve in curves]).clip(min=0)
        masses *= column.atoms.masses / cell_masses
        totals = masses.sum(axis=1, keepdims=True)
        is_discrete = column.atoms.masses.sum() > 1 - 1e-9
        atoms = Atoms(values, masses / (totals if is_discrete else totals.clip(min=1)))
    contents = _create_fit(grid, logs, atoms).contents
    tie_model = TieModel(finest_lattice=column.contents.tie_model.finest_lattice)
    return Fit(contents._replace(tie_model=tie_model, quantizer=column.quantizer))


def _create_identity_axis(axis: Axis) -> Axis:
    """Return an axis whose column is the latent variable of `axis`."""
    density = axis.latent_density
    lower, upper = density.support()
    return Axis(Support(lower, upper, density.periodic), lower, 0.0, 1.0, density)


def _build_grid(axis: Axis, knots: Array, size: float) -> tuple[Grid, Array]:
    """Return a grid through standardised `knots`, and its standardised centres."""
    centers = np.unique(axis.unstandardize(knots))
    # Knots that differ by roundoff alone would depend on the unit.
    centers = centers[np.diff(centers, prepend=-np.inf) > 1e-10 * axis.scale]
    knots = axis.standardize(centers).clip(*axis.density.support())
    return Grid.through(centers, axis.support), move_off_bounds(
        knots, axis.density, size
    )


def _normalize_curves(grid: Grid, logs: Array) -> tuple[list[Density], Array]:
    """Return a density for each row of unnormalised `logs`, and the normalised rows."""
    logs = np.maximum(logs - logs.max(axis=1, keepdims=True), _MIN_LOG_DENSITY)
    knots, rows = grid.build_curve(logs)
    curves = [Density(knots, row, grid.tails, grid.periodic) for row in rows]
    shifts = np.array([curve.logs[0] for curve in curves]) - rows[:, 0]
    return curves, logs + shifts[:, None]


def _create_fit(
    grid: Grid, logs: Array, atoms: Atoms, observations: Observations | None = None
) -> Fit:
    """The first row of `logs` and of the atoms' masses is the estimate."""
    (estimate, *_), logs = _normalize_curves(grid, logs)
    masses = atoms.masses.reshape(len(logs), -1)
    estimate = Density(
        estimate.knots,
        estimate.logs,
        grid.tails,
        grid.periodic,
        Atoms(atoms.values, masses[0]),
    )
    scales = np.full(len(logs) - 1, np.nan)
    draws = Draws(grid, logs[1:], scales, atoms=Atoms(atoms.values, masses[1:]))
    return Fit.from_draws(draws, observations, estimate)
