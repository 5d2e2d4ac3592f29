"""The average of the models without and with a point mass at a null value."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from pmfield.core.atoms import NO_ATOMS, Atoms
from pmfield.core.curve import Curve
from pmfield.core.draws import Draws
from pmfield.core.latent_likelihood import NULL_PRIOR
from pmfield.inference.averaging import ModelAverage
from pmfield.inference.solver import Solver
from pmfield.kernels.compile import Array
from pmfield.kernels.density.likelihood import fit_point_mass
from pmfield.univariate.components import Component, Components, stack_components
from pmfield.univariate.families.breaks import Breaks
from pmfield.univariate.families.flat import Flat
from pmfield.univariate.posterior import FieldPosterior
from pmfield.univariate.search import Family

_PRIOR_PROBABILITY = 0.2  # That there is a point mass at all.
# A point mass that is less probable than not is left out of the average. Otherwise
# nearly every fit would have a tiny one, and would depend on the origin of the axis.
_MIN_LOG_BAYES_FACTOR = math.log(1 / _PRIOR_PROBABILITY - 1)
_NAME_SUFFIX = " + point mass"


@dataclass(frozen=True, eq=False, kw_only=True)
class NullPosterior(FieldPosterior):
    """The components of `plain` and then, if the data favour them, of `conditional`."""

    null: float
    plain: FieldPosterior
    conditional: FieldPosterior  # Of the curve, given that there is a point mass.

    @classmethod
    def combine(
        cls, plain: FieldPosterior, conditional: FieldPosterior, null: float
    ) -> NullPosterior:
        values: dict[str, Any] = {f.name: getattr(plain, f.name) for f in fields(plain)}
        if conditional.log_evidence - plain.log_evidence > _MIN_LOG_BAYES_FACTOR:
            values["components"] = stack_components(
                [
                    *_add_log_prior(plain, math.log1p(-_PRIOR_PROBABILITY)),
                    *_add_log_prior(conditional, math.log(_PRIOR_PROBABILITY)),
                ]
            )
        return cls(**values, null=null, plain=plain, conditional=conditional)

    def compute_null_weight(self, average: ModelAverage) -> float:
        """Return the probability that there is a point mass."""
        return float(average.weights @ (average.indices >= len(self.plain.components)))

    @property
    def atoms(self) -> Atoms:
        """The point mass of the estimate, if it has one."""
        mass = self.average.weights @ self._compute_null_masses()[self.average.indices]
        return Atoms(np.array([self.null]), np.array([mass])) if mass else NO_ATOMS

    def build_tilted_curve(self, tilt: Array | float) -> Curve:
        """Weigh each component by the mass that it leaves to its curve."""
        components = _add_log_prior(self, np.log1p(-self._compute_null_masses()))
        return replace(self.plain, components=components).build_tilted_curve(tilt)

    def draw(self, size: int, rng: np.random.Generator) -> Draws:
        if not (weight := self.compute_null_weight(self.calibrated_average)):
            return self.plain.draw(size, rng)
        has_null = rng.random(size) < weight
        logs, ells = np.empty((size, self.grid.cells)), np.empty(size)
        for part, flags in ((self.plain, ~has_null), (self.conditional, has_null)):
            draws = part.draw(int(flags.sum()), rng)
            logs[flags], ells[flags] = draws.logs, draws.ell
        masses = np.zeros((size, 1))
        masses[has_null] = self.draw_null_masses(logs[has_null], rng).masses
        return Draws(self.grid, logs, ells, atoms=Atoms(np.array([self.null]), masses))

    def draw_with_conditional(self, rng: np.random.Generator) -> tuple[Draws, Draws]:
        """Return brief draws of the average, and those that have the point mass."""
        conditional = self.conditional.draw_briefly(rng)
        atoms = self.draw_null_masses(conditional.logs, rng)
        conditional = replace(conditional, atoms=atoms)
        expected_counts = np.arange(len(conditional) + 1) * self.compute_null_weight(
            self.average
        )
        has_null = np.diff(expected_counts.round())[:, None] > 0
        if has_null.all():
            return conditional, conditional
        logs = np.where(has_null, conditional.logs, self.plain.draw_briefly(rng).logs)
        atoms = atoms._replace(masses=atoms.masses * has_null)
        return replace(conditional, logs=logs, atoms=atoms), conditional

    def get_heavier_part(self) -> FieldPosterior:
        has_point_mass = len(self.components) > len(self.plain.components)
        return self.conditional if has_point_mass else self.plain

    def get_solver(self, component: Component) -> Solver:
        is_null = component.model in self.conditional.components.models
        return (self.conditional if is_null else self.plain).solver

    def draw_null_masses(self, logs: Array, rng: np.random.Generator) -> Atoms:
        """Draw the point mass beside each curve, as a normal in its log odds."""
        fitted = [
            _fit_odds(self.conditional, row + math.log(self.unit)) for row in logs
        ]
        odds, informations = np.reshape(fitted, (-1, 2)).T
        odds = odds * np.exp(rng.standard_normal(odds.size) / np.sqrt(informations))
        return Atoms(np.array([self.null]), (odds / (1 + odds))[:, None])

    def _compute_null_masses(self) -> Array:
        odds = np.zeros(len(self.components))
        for index in range(len(self.plain.components), odds.size):
            log_density = self.components[index].log_density
            odds[index] = _fit_odds(self.conditional, log_density)[0]
        return np.minimum(odds / (1 + odds), 1 - 1e-15)


def select_smooth_families(families: dict[Family, float]) -> dict[Family, float]:
    """Leave out the rough fields, which could imitate a point mass and so hide it."""
    smooth = {
        family: weight
        for family, weight in families.items()
        if not isinstance(family, Breaks | Flat)
        or (isinstance(family, Flat) and family.order > 1)
    }
    return smooth or families


def integrate_null_mass(profiled: FieldPosterior) -> FieldPosterior:
    """Add the point mass's Occam factor to components that maximised over its odds."""
    a, b = NULL_PRIOR
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    informations = [_fit_odds(profiled, c.log_density)[1] for c in profiled.components]
    log_factors = 0.5 * np.log(2 * np.pi / np.array(informations)) - log_beta
    for model in profiled.components.models:
        model.name += _NAME_SUFFIX
    return replace(profiled, components=_add_log_prior(profiled, log_factors))


def _fit_odds(posterior: FieldPosterior, log_density: Array) -> tuple[float, float]:
    quadrature, _, rows, truncations = posterior.solver.likelihood
    return fit_point_mass(quadrature, rows, truncations, log_density)


def _add_log_prior(posterior: FieldPosterior, changes: Array | float) -> Components:
    components = posterior.components
    return replace(components, log_priors=components.log_priors + changes)
