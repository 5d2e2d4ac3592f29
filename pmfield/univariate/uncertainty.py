"""The calibrated posterior of a whole fit, as draws and as a band.

It has three parts: the model average, the tail models and the masses of the atoms.
`draw_densities` samples it, and `compute_band` gives its quantiles without sampling.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from pmfield.core.atoms import NO_ATOMS, Atoms
from pmfield.core.density import Density
from pmfield.core.draws import Draws
from pmfield.kernels.compile import Array
from pmfield.kernels.density.likelihood import TINY
from pmfield.univariate.contents import Contents
from pmfield.univariate.posterior import FieldPosterior
from pmfield.univariate.tails import apply_tail_models, widen_band

_MAX_RANKED_POINTS = 400
# The fraction of draws whose most extreme rank sets the number of independent points.
# It is large enough for 1000 draws to estimate that rank well.
_EXCURSION_FRACTION = 0.15


def draw_densities(contents: Contents, size: int, rng: np.random.Generator) -> Draws:
    posterior, atoms = contents.posterior, contents.curve.atoms
    if isinstance(posterior, Draws):
        return posterior.draws(size, rng)
    draws = posterior.draw(size, rng)
    if contents.tail_models:
        logs = draws.logs.copy()
        apply_tail_models(logs, posterior, contents.tail_models, rng)
        draws = replace(draws, logs=logs - math.log(posterior.unit))
    if not atoms.values.size:
        return replace(draws, atoms=NO_ATOMS)
    if draws.atoms.values.size:  # The posterior has its own point mass, at a null.
        return draws
    return replace(draws, atoms=_draw_atoms(contents, posterior, size, rng))


def _draw_atoms(
    contents: Contents, posterior: FieldPosterior, size: int, rng: np.random.Generator
) -> Atoms:
    """Return Dirichlet draws of the masses, each with its own design effect."""
    values, masses = contents.curve.atoms
    masses = np.append(masses, _get_continuous_mass(contents.curve))
    # Censoring leaves fewer rows that could have shown an atom.
    ties, row_count = contents.tie_model, posterior.size
    if ties.atom_counts.any():
        row_count = ties.atom_counts.sum() / ties.atom_probabilities.sum()
    effects = np.ones(masses.size)
    if (design := posterior.design_effects) is not None:
        grid = posterior.grid
        cell_masses = np.exp(posterior.mean_log_density) * grid.widths
        effects[:-1] = design.evaluate(values)
        effects[-1] = np.average(design.evaluate(grid.centers), weights=cell_masses)
    totals = effects * rng.gamma(row_count * masses / effects, size=(size, masses.size))
    return Atoms(values, totals[:, :-1] / totals.sum(axis=1, keepdims=True))


def compute_band(
    contents: Contents,
    x: Array,
    prob: float,
    simultaneous: bool,
    get_draws: Callable[[], Draws],
) -> tuple[Array, Array]:
    """Return the credible band of the density at `x`. It always holds the estimate.

    `get_draws` is called only where the one-loop expansion does not suffice.
    """
    curve, posterior = contents.curve, contents.posterior
    tail_probability = (1 - prob) / 2
    if simultaneous:  # Šidák's correction.
        test_count = _count_independent_points(x[curve.pdf(x) > 0], get_draws)
        tail_probability = -math.expm1(math.log(prob) / test_count) / 2
    log_band = None
    if isinstance(posterior, FieldPosterior):
        score = NormalDist().inv_cdf(tail_probability) * posterior.band_score_factor
        tail_probability = max(NormalDist().cdf(score), 1e-15)
        log_band = _expand_log_band(contents, posterior, tail_probability)
    if log_band is None:
        draws = get_draws()
        logs = draws.logs + np.log(draws.areas + TINY)[:, None]
        log_band = np.quantile(logs, [tail_probability, 1 - tail_probability], axis=0)

    interpolate = isinstance(posterior, FieldPosterior) or posterior.interpolate
    knots, log_band = posterior.grid.build_curve(log_band, interpolate)
    x = posterior.grid.support.wrap(x)
    log_estimate = curve.logpdf(x)
    if not _get_continuous_mass(curve):
        return np.exp(log_estimate), np.exp(log_estimate)
    # Beyond the outer knots, the band falls as the estimate does.
    log_decay = log_estimate - curve.logpdf(x.clip(knots[0], knots[-1]))
    lower, upper = (np.interp(x, knots, end) + log_decay for end in log_band)
    return (
        np.exp(np.minimum(lower, log_estimate)),
        np.exp(np.maximum(upper, log_estimate)),
    )


def _expand_log_band(
    contents: Contents, posterior: FieldPosterior, tail_probability: float
) -> Array | None:
    """Return the band at the centres, adding the three parts' widths in quadrature."""
    if (log_band := posterior.compute_log_band(tail_probability)) is None:
        return None
    center = posterior.mean_log_density - math.log(posterior.unit)
    log_band = widen_band(log_band, center, contents.tail_models, tail_probability)
    curve, mass = contents.curve, _get_continuous_mass(contents.curve)
    if mass == 1:
        return log_band
    smooth = Density(curve.knots, curve.logs, curve.tails, curve.periodic)
    center = smooth.logpdf(posterior.grid.centers)
    log_mass_sd = math.sqrt((1 - mass) / (mass * contents.size + TINY))
    half_widths = np.hypot(
        log_band - center, NormalDist().inv_cdf(tail_probability) * log_mass_sd
    )
    return center + np.log(mass + TINY) + half_widths * [[-1], [1]]


def _get_continuous_mass(curve: Density) -> float:
    mass = 1 - float(curve.atoms.masses.sum())
    return mass if mass > 1e-12 else 0.0


def _count_independent_points(x: Array, get_draws: Callable[[], Draws]) -> float:
    """Return how many independent points would leave a band as often as draws do."""
    x = np.unique(x)
    if x.size < 2:
        return 1.0
    densities = get_draws().pdf(x[:: 1 + x.size // _MAX_RANKED_POINTS])
    ranks = (densities.argsort(axis=0).argsort(axis=0) + 0.5) / len(densities)
    most_extreme = np.minimum(ranks, 1 - ranks).min(axis=1)
    pointwise_level = 2 * np.quantile(most_extreme, _EXCURSION_FRACTION)
    return max(math.log1p(-_EXCURSION_FRACTION) / math.log1p(-pointwise_level), 1.0)
