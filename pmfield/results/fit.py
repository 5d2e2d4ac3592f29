"""The result of `fit`."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from pmfield.core.atoms import NO_ATOMS, Atoms
from pmfield.core.density import Density
from pmfield.core.draws import Draws
from pmfield.core.estimate import (
    Estimate,
    create_circular_estimate,
    create_index,
)
from pmfield.data.formatting import format_number
from pmfield.data.observations import Observations, TieModel
from pmfield.data.time_encoding import NUMERIC_ENCODING, TimeEncoding
from pmfield.inference.averaging import sum_weights_by_name
from pmfield.io import format_1, storage
from pmfield.io.fit_record import decode_contents, encode_contents
from pmfield.kernels.compile import Array
from pmfield.kernels.density.averages import mix_curves
from pmfield.kernels.density.likelihood import TINY
from pmfield.results import extrapolation, latent, scoring
from pmfield.results.base import Result
from pmfield.results.modes import Modes, find_modes
from pmfield.univariate import row_removal
from pmfield.univariate.catalogue import Settings
from pmfield.univariate.contents import Contents, Digest
from pmfield.univariate.latent import estimate_monte_carlo_error
from pmfield.univariate.point_masses import compute_atom_log_evidence
from pmfield.univariate.posterior import FieldPosterior
from pmfield.univariate.uncertainty import compute_band, draw_densities
from pmfield.validation import (
    RandomState,
    as_draw_count,
    as_floats,
    as_probability,
    as_quantiles,
    as_scale,
    raise_if_any,
)

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes

    from pmfield.diagnostics.agreement import Agreement

SUMMARY_DRAWS = 1000

type PlotKind = Literal["pdf", "cdf", "sf", "hazard"]


class Fit(Density, Result):
    """A density estimate with its posterior, as `fit` and `load` return it.

    The methods of `Density` describe the estimate itself. Those that return an
    `Estimate` give a quantity's posterior, all from the same 1000 seeded draws.

    Probabilities, quantiles, moments and draws describe the recorded values.
    `pdf`, `band`, `slope`, `hazard` and `modes` describe the curve before rounding, and
    `smooth` is that curve as a distribution of its own.

    Parameters
    ----------
    contents
        The components of the fit. Call `fit` or `Fit.from_draws` to build them.

    Examples
    --------
    >>> fit = pmf.fit(np.random.default_rng(0).poisson(3, 500))
    >>> fit.median()
    3.0
    >>> print(f"{fit.probability(3, None):.1f}")
    0.4 (90%: 0.3 to 0.4)
    """

    _record_kind = "fit"

    def __init__(self, contents: Contents) -> None:
        curve = contents.curve
        self._set_components(
            curve._curve, curve.periodic, curve.atoms, contents.quantizer
        )
        self.contents = contents

    @classmethod
    def from_draws(
        cls,
        draws: Draws,
        observations: Observations | None = None,
        estimate: Density | None = None,
    ) -> Fit:
        """Build a fit whose posterior is a given set of draws.

        Parameters
        ----------
        draws
            The posterior.
        observations
            The data, for `size` and for plots.
        estimate
            The point estimate. By default, the mean of the draws.

        Returns
        -------
        Fit

        Examples
        --------
        >>> grid = pmf.Grid(0, 4, cells=4)
        >>> draws = pmf.saddle([50, 50, 50, 50], grid, ell=1.0).draws(100, 0)
        >>> round(pmf.Fit.from_draws(draws).mean(), 1)
        2.0
        """
        grid, observations = draws.grid, observations or Observations()
        if estimate is None:
            logs = np.array([density.logs for density in draws])
            weights = (draws.areas + TINY) / len(draws)
            curve = mix_curves(draws[0].knots, logs, weights, 1.0, 1e-6)
            masses = np.mean([density.atoms.masses for density in draws], axis=0)
            atoms = Atoms(draws.atoms.values, masses)
            estimate = Density(*curve, grid.tails, grid.periodic, atoms)
        unrounded = draws if draws.quantizer is None else replace(draws, quantizer=None)
        size = observations.size
        contents = Contents(estimate, unrounded, observations, Settings(), size)
        return cls(contents._replace(quantizer=draws.quantizer))

    def __repr__(self) -> str:
        return self.describe()

    def describe(self, write: Callable[[Any], str] | None = None) -> str:
        """Return the text that `print` shows.

        Parameters
        ----------
        write
            A function that formats one value.

        Returns
        -------
        str

        Examples
        --------
        >>> fit = pmf.fit(np.random.default_rng(0).normal(50, 3, 1000))
        >>> print(fit.describe("{:.0f} cm".format))
        Fit of 1000 values
          The median is 50 cm, and 90% lie from 45 cm to 55 cm.
        """
        notes = self._format_notes(write) if write else self.notes
        write = write or format_number
        lower, upper = self.support()
        title = f"Fit of {format_number(self.size, 6)} values" if self.size else "Fit"
        if self.contents.name:
            title += f" of {self.contents.name}"
        if self.periodic:
            title += ", on a circle"
        if math.isfinite(lower):
            title += f" from {write(lower)}"
        if math.isfinite(upper):
            title += f" {'to' if math.isfinite(lower) else 'up to'} {write(upper)}"
        return "\n  ".join([title, self._describe_location(write), *notes])

    def _describe_location(self, write: Callable[[Any], str]) -> str:
        if self.periodic:
            return f"The mean direction is {write(self.mean())}."
        subject, levels = "The median", np.array([0.05, 0.5, 0.95])
        limits = self.contents.observations.truncation_interval
        if np.isfinite(limits).any():  # The mass outside these limits is unknown.
            cause = "detection" if self.contents.latent else "truncation"
            subject = f"Within the limits of {cause}, the median"
            below, above = self.cdf(limits)
            levels = below + (above - below) * levels
        lower, median, upper = map(write, self.ppf(levels))
        return f"{subject} is {median}, and 90% lie from {lower} to {upper}."

    @property
    def size(self) -> float:
        """The number of observations or, with `weights`, the effective number."""
        return self.contents.size

    @property
    def step(self) -> float | None:
        """The step that the values were found to be rounded to."""
        return self.contents.step or None

    @cached_property
    def smooth(self) -> Fit:
        """The continuous distribution behind any rounding and heaps, without atoms."""
        if not self.atoms.values.size:
            return self._unrounded
        posterior, tie_model = self.contents.posterior, self.contents.tie_model
        if isinstance(posterior, Draws):
            if not posterior.areas.any():
                raise ValueError(
                    "All the mass is in atoms, so there is no smooth part."
                )
            posterior = replace(posterior, atoms=NO_ATOMS)
        contents = self.contents._replace(
            curve=Density(self.knots, self.logs, self.tails, self.periodic),
            posterior=posterior,
            size=self.contents.observations.size or self.size * self._area,
            notes=(),
            tie_model=TieModel(
                finest_lattice=tie_model.finest_lattice, identified=tie_model.identified
            ),
            quantizer=None,
        )
        return Fit(contents)

    @cached_property
    def _unrounded(self) -> Fit:
        """The same fit, atoms included, before its curve is rounded."""
        if self.quantizer is None:
            return self
        return Fit(self.contents._replace(quantizer=None))

    def pmf(self, k: ArrayLike) -> Array:
        """Return the probability of recording exactly `k`.

        Parameters
        ----------
        k
            Values, in any shape.

        Returns
        -------
        ndarray
            The mass of any atom at `k`, plus that of the curve that rounds to `k`.

        Examples
        --------
        >>> goals = pmf.fit(np.random.default_rng(0).poisson(1, 2000))
        >>> goals.pmf([-1, 0, 0.5, 2]).round(1)
        array([0. , 0.4, 0. , 0.2])
        """
        if self.quantizer is not None or not self._area:
            return super().pmf(k)
        # Rounding that is too fine to need a quantizer still gives a value its cell.
        k = self.contents.posterior.grid.support.wrap(as_floats(k, "k"))
        with np.errstate(invalid="ignore"):
            lower, upper = self.contents.tie_model.find_cells(k)
        cell_masses = self._area * self.smooth.mass_between(lower, upper)
        return super().pmf(k) + np.where(lower < upper, cell_masses, 0.0)

    def log_score(self, x: ArrayLike, atom_width: float | None = None) -> Array:
        """Return the log likelihood of new values, allowing for atoms and rounding.

        A value that has a probability scores log(pmf / width), and any other scores
        `logpdf`. The width is that of the value's rounding cell or, for an atom among
        unrounded values, the median gap between the sample's distinct values. The
        dominating measure is thus Lebesgue measure plus a mass of that width at each
        such value. Scores are comparable in any unit, and counts score log(pmf).

        Parameters
        ----------
        x
            Values, in any shape.
        atom_width
            The width for every atom. Fix it, for example at 1, to compare the scores
            with those of another model or of a fit to other data.

        Returns
        -------
        ndarray

        Examples
        --------
        >>> rain = np.r_[np.zeros(300), np.random.default_rng(0).gamma(4, size=100)]
        >>> fit = pmf.fit(rain, bounds=(0, None))
        >>> fit.log_score([0, 3]).round()
        array([ 3., -3.])
        >>> np.exp(fit.log_score([0], atom_width=1)).round(2)
        array([0.75])
        """
        x = self.contents.posterior.grid.support.wrap(as_floats(x, "x"))
        widths = scoring.find_cell_widths(self.contents, x)
        if atom_width is not None:
            atom_width = as_scale(atom_width, "atom_width")
            widths = np.where(self.atoms.mass_at(x) > 0, atom_width, widths)
        resolution = scoring.estimate_resolution(self.contents)
        return scoring.compute_log_score(
            self, x, np.where(widths > 0, widths, resolution)
        )

    @property
    def identified(self) -> tuple[float, float]:
        """The range in which truncation and censoring let the data show the shape."""
        return extrapolation.find_identified_range(self.contents)

    @property
    def notes(self) -> list[str]:
        """What was found out about the data, and what they cannot show."""
        return self._format_notes(lambda value: format_number(value, 6))

    def _format_notes(self, write: Callable[[Any], str]) -> list[str]:
        ends = zip(("below", "above"), self.identified, self.support(), strict=True)
        return [*self.contents.notes] + [
            f"The density {side} {write(end)} is not identified by the data."
            for side, end, bound in ends
            if end != bound
        ]

    @property
    def log_evidence(self) -> float:
        """log p(data): a density in the data's units, or the intervals' probability."""
        if (digest := self.contents.digest) and digest.weights:
            return digest.log_evidence
        log_evidence = self._field_posterior.log_evidence
        counts = self.contents.tie_model.atom_counts
        if counts.any():
            smooth_size = self.contents.observations.size
            log_evidence += compute_atom_log_evidence(counts[counts > 0], smooth_size)
        return log_evidence

    @property
    def weights(self) -> dict[str, float]:
        """The posterior weight of each model that has any, heaviest first."""
        if (digest := self.contents.digest) and digest.weights:
            return dict(digest.weights)
        average = self._field_posterior.average
        components = self._field_posterior.get_components(average)
        names = (component.model.name for component in components)
        return sum_weights_by_name(names, average.weights)

    @property
    def log_departure(self) -> float:
        """The log Bayes factor for any departure from `reference`, against none."""
        posterior = self._field_posterior
        is_fixed = np.array([c.model.is_fixed_reference for c in posterior.components])
        if not is_fixed.any():
            raise ValueError(
                "log_departure needs a fit with a reference and a free ell."
            )
        logs = posterior.log_joints
        return float(np.logaddexp.reduce(logs[~is_fixed]) - logs[is_fixed][0])

    def band(
        self, x: ArrayLike, prob: float = 0.9, simultaneous: bool = False
    ) -> tuple[Array, Array]:
        """Return the credible band of `pdf`, which always contains the estimate.

        Parameters
        ----------
        x
            Points, in any shape.
        prob
            The probability that the band contains the density.
        simultaneous
            Whether that holds for all the points together, or for each separately.

        Returns
        -------
        lower, upper : ndarray

        Examples
        --------
        >>> fit = pmf.fit(np.random.default_rng(0).normal(size=2000))
        >>> np.round(fit.band(0), 1)
        array([0.4, 0.4])
        """
        x, prob = as_floats(x, "x"), as_probability(prob)
        return compute_band(
            self.contents, x, prob, simultaneous, lambda: self.summary_draws
        )

    def slope(self, x: ArrayLike, width: float | None = None) -> Estimate:
        """Estimate the slope of `pdf` by a central difference.

        Parameters
        ----------
        x
            Points, in any shape.
        width
            The distance across which the difference is taken, since a rough draw has no
            derivative. By default, the interquartile range times N ** (-1 / 5) / 2.

        Returns
        -------
        Estimate

        Examples
        --------
        >>> fit = pmf.fit(np.random.default_rng(0).normal(size=2000))
        >>> (fit.slope([-1, 1]) > 0).mean.round(1)
        array([1., 0.])
        """
        x = as_floats(x, "x")
        if width is None:
            interquartile_range = np.ptp(self.smooth.ppf([0.25, 0.75]))
            width = interquartile_range * max(self.size, 1) ** -0.2 / 2
        width = as_scale(width, "width")
        lower, upper = x - width / 2, x + width / 2
        if not self.periodic:
            lower, upper = lower.clip(*self.support()), upper.clip(*self.support())
        distance = np.where(upper > lower, upper - lower, np.inf)
        slopes = self.summary(lambda d: (d.pdf(upper) - d.pdf(lower)) / distance)
        return self._annotate(slopes, create_index(x=x), x)

    def draws(self, size: int = 1000, random_state: RandomState = None) -> Draws:
        """Draw whole distributions from the posterior.

        Parameters
        ----------
        size
            The number of draws.
        random_state
            A seed or a NumPy generator.

        Returns
        -------
        Draws

        Examples
        --------
        >>> fit = pmf.fit(np.random.default_rng(0).normal(size=200))
        >>> fit.draws(20, random_state=0).pdf([0, 1]).shape
        (20, 2)
        """
        grid, rng = self.contents.posterior.grid, np.random.default_rng(random_state)
        size = as_draw_count(size, 4 * grid.cells + self.atoms.values.size)
        draws = draw_densities(self.contents, size, rng)
        return replace(draws, quantizer=self.quantizer)

    @cached_property
    def summary_draws(self) -> Draws:
        """The draws behind every `Estimate`."""
        if self.quantizer is not None:
            return replace(self._unrounded.summary_draws, quantizer=self.quantizer)
        if isinstance(posterior := self.contents.posterior, Draws):
            return posterior
        # The seed is independent of the unit, but differs between most pairs of fits.
        seed = [posterior.grid.cells, len(posterior.components), round(self.size)]
        return self.draws(SUMMARY_DRAWS, np.random.default_rng(seed))

    def summary(self, func: Callable[[Density], ArrayLike]) -> Estimate:
        """Estimate your own function of the distribution.

        Parameters
        ----------
        func
            A function from a `Density` to a number or an array.

        Returns
        -------
        Estimate

        Examples
        --------
        >>> fit = pmf.fit(np.random.default_rng(0).normal(10, 2, 2000))
        >>> print(f"{fit.summary(lambda d: d.std() / d.mean()):.1f}")
        0.2 (90%: 0.2 to 0.2)
        """
        estimate = self.summary_draws.summary(func)
        return replace(estimate, extrapolated=self.contents.is_extrapolated)

    def entropy(self) -> Estimate:
        """Estimate the entropy, which is minus the mean `log_score` with atom_width=1.

        That is the differential entropy of measurements, and Shannon's entropy of
        counts or of atoms alone.

        Returns
        -------
        Estimate
            In nats.

        Examples
        --------
        >>> fit = pmf.fit(np.random.default_rng(0).normal(size=5000))
        >>> print(f"{fit.entropy():.1f}")
        1.4 (90%: 1.4 to 1.4)
        """
        is_extrapolated = extrapolation.has_unidentified_mass(self.contents)
        entropy = self.summary(scoring.compute_entropy)
        return replace(entropy, extrapolated=is_extrapolated)

    def quantile(self, q: ArrayLike, given: float = -math.inf) -> Estimate:
        """Estimate quantiles of the recorded value.

        Parameters
        ----------
        q
            Probabilities, in any shape.
        given
            Condition on a value above this.

        Returns
        -------
        Estimate
            It is marked `extrapolated` if `q` is below 1 / (N + 1) or above N / (N + 1)
            on an unbounded side, unless the quantile is an atom.

        Examples
        --------
        >>> fit = pmf.fit(np.random.default_rng(0).normal(50, 2, 300))
        >>> print(f"{fit.quantile(0.5):.0f}", fit.quantile(0.999).extrapolated)
        50 (90%: 50 to 50) True
        """
        q = as_quantiles(q)
        self._check_given(given)
        if given == -math.inf:
            quantiles = self.summary(lambda d: d.ppf(q))
        else:
            quantiles = self.summary(
                lambda d: np.maximum(d.isf((1 - q) * d.sf(given)), given)
            )
        levels = np.atleast_1d(1 - (1 - q) * self.sf(given))
        is_beyond = extrapolation.has_quantile_beyond_sample(
            self.contents, self, levels
        )
        return self._annotate(
            quantiles,
            create_index(q=q),
            *quantiles.interval(),
            given,
            is_beyond=is_beyond,
        )

    def probability(
        self, lower: ArrayLike | None = None, upper: ArrayLike | None = None
    ) -> Estimate:
        """Estimate the probability of a recorded value with lower < x <= upper.

        Parameters
        ----------
        lower, upper
            The ends, which broadcast together. `lower` is excluded, `upper` is
            included, and None is no limit. On a circle, a range runs on from `lower`.

        Returns
        -------
        Estimate
            It is marked `extrapolated` if a range lies wholly beyond the sample.

        Examples
        --------
        >>> goals = pmf.fit(np.repeat([0, 1, 2, 3], [500, 300, 150, 50]))
        >>> print(f"{goals.probability(0, None):.1f}")  # At least one goal.
        0.5 (90%: 0.5 to 0.5)
        """
        start = as_floats(-np.inf if lower is None else lower, "lower")
        end = as_floats(np.inf if upper is None else upper, "upper")
        raise_if_any(np.isnan(start) | np.isnan(end), "ranges", "have a NaN end")
        if not self.periodic:
            raise_if_any(start > end, "ranges", "have lower > upper")
        masses = self.summary(lambda d: d.mass_between(start, end))
        is_beyond = extrapolation.has_range_beyond_sample(
            self.contents, self, start, end
        )
        index = create_index(lower=start, upper=end)
        return self._annotate(masses, index, start, end, is_beyond=is_beyond)

    def survival(self, x: ArrayLike, given: float = -math.inf) -> Estimate:
        """Estimate the probability of a recorded value above `x`.

        Parameters
        ----------
        x
            Thresholds, in any shape.
        given
            Condition on a value above this.

        Returns
        -------
        Estimate

        Examples
        --------
        >>> lives = pmf.fit(np.random.default_rng(0).exponential(size=5000), (0, None))
        >>> print(f"{lives.survival(1.7, given=1):.1f}")
        0.5 (90%: 0.5 to 0.5)
        """
        self._check_given(given)
        x = as_floats(x, "x")
        index, x = create_index(x=x), np.maximum(x, given)
        survival = self.summary(lambda d: d.sf(x) / np.maximum(d.sf(given), TINY))
        is_beyond = extrapolation.has_range_beyond_sample(
            self.contents, self, x, np.inf
        )
        return self._annotate(survival, index, x, given, is_beyond=is_beyond)

    def hazard(self, x: ArrayLike) -> Estimate:
        """Estimate the event rate among survivors: pdf / sf, before any rounding.

        Parameters
        ----------
        x
            Times, in any shape.

        Returns
        -------
        Estimate

        Examples
        --------
        >>> lives = pmf.fit(np.random.default_rng(0).exponential(5, 5000), (0, None))
        >>> print(f"{lives.hazard(3):.1f}")
        0.2 (90%: 0.2 to 0.2)
        """
        x = as_floats(x, "x")
        rates = self._unrounded.summary(lambda d: d.pdf(x) / np.maximum(d.sf(x), TINY))
        return self._annotate(rates, create_index(x=x), x)

    def moments(self) -> dict[str, Estimate]:
        """Estimate the moments of the recorded value.

        Returns
        -------
        dict of str to Estimate
            "mean", "sd", "skewness" and the excess "kurtosis". On a circle, only the
            circular "mean" and "sd".

        Examples
        --------
        >>> fit = pmf.fit(np.random.default_rng(0).normal(50, 3, 1000))
        >>> print(f"{fit.moments()['sd']:.0f}")
        3 (90%: 3 to 3)
        """
        if self.periodic:
            means = self.summary(Density.mean).draws
            return {
                "mean": create_circular_estimate(means, *self.support()),
                "sd": self.summary(Density.std),
            }
        is_extrapolated = extrapolation.has_unidentified_mass(self.contents)
        columns = self.summary(Density._compute_moments).draws.T
        names = "mean", "sd", "skewness", "kurtosis"
        return {
            name: Estimate(column, extrapolated=is_extrapolated)
            for name, column in zip(names, columns, strict=True)
        }

    def modes(self, prominence: float = 0.01) -> Modes:
        """Find the modes of every draw.

        An atom is a peak as wide as the rounding step, or very narrow if there is none.
        On a circle, positions run for one period from where the estimate is lowest.

        Parameters
        ----------
        prominence
            The least probability that a mode must have above the dip that separates it
            from a higher one.

        Returns
        -------
        Modes

        Examples
        --------
        >>> x = np.random.default_rng(0).normal([2, 12], size=(500, 2)).ravel()
        >>> pmf.fit(x).modes(prominence=0.05).positions().mean.round()
        array([ 2., 12.])
        """
        prominence = as_probability(prominence, "prominence")
        wrap_point = self.knots[self.logs.argmin()]
        draws = self._unrounded.summary_draws
        return find_modes(draws, prominence, wrap_point, self.contents.step)

    def summarize_rows(
        self, prob: float = 0.9, above: float | None = None
    ) -> pd.DataFrame:
        """Tabulate the posterior of each row's latent value.

        It includes the uncertainty of the population.

        Parameters
        ----------
        prob
            The probability of the equal-tailed intervals.
        above
            A threshold, which adds the column "probability_above".

        Returns
        -------
        DataFrame
            It has the rows' labels, the posterior's "mean", "sd", "lower" and "upper",
            and the raw "estimate" and "standard_error". With a null value, "lfdr" and
            "lfsr" are the local false discovery and false sign rates, given that there
            is a point mass.

        Examples
        --------
        >>> rows = pmf.Likelihoods.from_binomial([18, 17, 14, 12, 11, 10, 9, 7], 45)
        >>> table = pmf.fit(rows).summarize_rows()
        >>> table.loc[0, ["estimate", "mean"]].round(1).tolist()
        [0.4, 0.3]
        """
        return latent.summarize_fitted_rows(self.contents, prob, above)

    def estimate_total(
        self, lower: ArrayLike | None = None, upper: ArrayLike | None = None
    ) -> Estimate:
        """Estimate the expected size of the population, detected or not.

        Divide it by the survey's duration or volume for a rate. The members outside
        `identified` are limited to twice the median of the total.

        Parameters
        ----------
        lower, upper
            Count only the members with lower < latent value <= upper.

        Returns
        -------
        Estimate

        Examples
        --------
        >>> rows = pmf.Likelihoods.from_poisson(np.arange(400) % 9)
        >>> fit = pmf.fit(rows, selection=lambda x: 0.25)
        >>> print(f"{fit.estimate_total().draws.mean():.2g}")
        1.6e+03
        """
        totals = latent.draw_totals(self.contents, self.summary_draws, lower, upper)
        fractions = self.probability(lower, upper)
        is_extrapolated = fractions.extrapolated or extrapolation.has_unidentified_end(
            self.contents, lower, upper
        )
        return replace(fractions, draws=totals, extrapolated=is_extrapolated)

    @property
    def monte_carlo_error(self) -> float:
        """The sd of the log likelihood, from finite samples and injections."""
        rows = self.contents.latent
        return estimate_monte_carlo_error(rows, self) if rows else 0.0

    def evidence(self, model: str | None = None) -> xr.Dataset:
        """Tabulate the terms of the evidence.

        Parameters
        ----------
        model
            A key of `weights`, to solve that model on a grid of ell. By default, the
            table has every model and ell that the fit tried, with its weight.

        Returns
        -------
        xarray.Dataset

        Examples
        --------
        >>> table = pmf.fit(np.random.default_rng(0).normal(size=200)).evidence()
        >>> round(float(table["weight"].sum()), 6)
        1.0
        """
        from pmfield.results import export

        if model is None:
            return export.tabulate_components(self._field_posterior)
        return export.profile_evidence(self._field_posterior, model)

    def to_datatree(
        self, draws: int = 500, random_state: RandomState = 0
    ) -> xr.DataTree:
        """Export posterior draws and the observations for ArviZ.

        Parameters
        ----------
        draws
            The length of each of the four chains.
        random_state
            A seed or a NumPy generator.

        Returns
        -------
        xarray.DataTree

        Examples
        --------
        >>> fit = pmf.fit(np.random.default_rng(0).normal(size=200))
        >>> fit.to_datatree(draws=20)["posterior"]["median"].shape
        (4, 20)
        """
        from pmfield.results.export import CHAIN_COUNT, build_datatree

        rng = np.random.default_rng(random_state)
        as_draw_count(draws, CHAIN_COUNT * self.knots.size)
        chains = [self.draws(draws, rng) for _ in range(CHAIN_COUNT)]
        return build_datatree(self.contents, chains)

    def check(self, draws: int = 1000, random_state: RandomState = 0) -> Agreement:
        """Compare the estimate and its band with NUTS on the heaviest models.

        This takes about 10 to 30 seconds.

        Parameters
        ----------
        draws
            The length of each chain, which the models share by their weights.
        random_state
            A seed or a NumPy generator.

        Returns
        -------
        Agreement
            Its `verdict` is "agrees", "differs" or "inconclusive".

        Examples
        --------
        >>> fit = pmf.fit(np.random.default_rng(0).normal(size=200))
        >>> fit.check().verdict  # doctest: +SKIP
        'agrees'
        """
        from pmfield.diagnostics.check import check

        return check(self._field_posterior, draws, np.random.default_rng(random_state))

    def plot(
        self,
        ax: Axes | None = None,
        *,
        kind: PlotKind = "pdf",
        prob: float = 0.9,
        data: bool = True,
        xlim: tuple[float, float] | None = None,
        log: bool | None = None,
        time_encoding: TimeEncoding = NUMERIC_ENCODING,
        **line_options: Any,
    ) -> Axes:
        """Draw the estimate, its credible band and the data.

        Point masses are stems, unless they are many small heaps. Truncated data are
        shown within their limits, and hatching marks where the data do not identify the
        density.

        Parameters
        ----------
        ax
            The axes. By default, the current ones.
        kind
            The function to draw: "pdf", "cdf", "sf" or "hazard".
        prob
            The probability of the pointwise band.
        data
            Whether to add a histogram and a rug or, for "cdf" and "sf", the
            Kaplan-Meier curve.
        xlim
            The range to draw. The default omits far tails, and a label says how many
            values lie there.
        log
            Whether to use a log axis, on which the density is that of log x. By
            default, data that span decades get one.
        time_encoding
            What the numbers stand for. `DatedFit.plot` sets it.
        **line_options
            Properties of the Matplotlib line, such as `label` and `color`.

        Returns
        -------
        matplotlib.axes.Axes

        Examples
        --------
        >>> fit = pmf.fit(np.random.default_rng(0).normal(size=200))
        >>> fit.plot(plt.figure().gca(), kind="cdf", color="red").get_ylabel()
        'cumulative probability'
        """
        from pmfield.plotting.density import plot_fit

        return plot_fit(
            self, ax, kind, prob, data, xlim, log, time_encoding, line_options
        )

    def plot_rows(self, ax: Axes | None = None, *, prob: float = 0.9) -> Axes:
        """Draw the population and its band, above each row's raw and shrunken value.

        Of more than 150 rows, those at evenly spaced ranks are drawn.

        Parameters
        ----------
        ax
            The axes to draw on. The default is the current axes.
        prob
            The probability of the band.

        Returns
        -------
        Axes

        Examples
        --------
        >>> rows = pmf.Likelihoods.from_binomial([18, 17, 14, 12, 11, 10, 9, 7], 45)
        >>> ax = pmf.fit(rows).plot_rows()
        """
        from pmfield.plotting.rows import plot_rows

        return plot_rows(self, self.summarize_rows(prob), ax, prob)

    def plot_evidence(self, ax: Axes | None = None, model: str | None = None) -> Axes:
        """Draw one model's evidence and its terms against ell.

        Parameters
        ----------
        ax
            The axes. By default, the current ones.
        model
            A key of `weights`. By default, the heaviest model.

        Returns
        -------
        matplotlib.axes.Axes

        Examples
        --------
        >>> fit = pmf.fit(np.random.default_rng(0).normal(size=200))
        >>> len(fit.plot_evidence(plt.figure().gca()).lines)
        3
        """
        from pmfield.plotting.density import plot_evidence

        model = next(iter(self.weights)) if model is None else model
        return plot_evidence(self.evidence(model), model, ax)

    @property
    def _field_posterior(self) -> FieldPosterior:
        if self.contents.digest:
            raise ValueError(
                "This needs the rows, and the fit was saved with include_rows=False."
            )
        if not isinstance(self.contents.posterior, FieldPosterior):
            raise ValueError("This fit was made from draws, so it weighs no models.")
        return self.contents.posterior

    def _to_record(self, include_rows: bool = True) -> storage.Record:
        if include_rows:
            return encode_contents(self.contents)
        row_removal.require_size(self.size)
        return encode_contents(self._remove_rows())

    def _remove_rows(self) -> Contents:
        if self.contents.digest:
            return self.contents
        resolution = scoring.estimate_resolution(self.contents)
        digest = Digest(math.nan, {}, resolution)
        if not isinstance(self.contents.posterior, Draws):
            digest = Digest(self.log_evidence, self.weights, resolution)
        draws = self._unrounded.summary_draws
        return row_removal.remove_rows(self.contents, draws, self.identified, digest)

    def _annotate(
        self,
        estimate: Estimate,
        index: pd.Index | None,
        *points: Array | float,
        is_beyond: bool = False,
    ) -> Estimate:
        """Label an estimate, and mark it extrapolated if any point is unidentified."""
        is_unidentified = extrapolation.has_unidentified_points(self.contents, *points)
        return replace(estimate, extrapolated=is_beyond or is_unidentified, index=index)

    def _check_given(self, given: float) -> None:
        if np.ndim(given) or not given < self.support()[1]:
            raise ValueError(
                f"given must be one number below the upper bound, not {given}."
            )


def restore_fit(record: storage.Record, version: int) -> Fit:
    """Rebuild a fit from its record. Released pickles name this function's path."""
    storage.check_version(version)
    return Fit(format_1.migrate(record) if version == 1 else decode_contents(record))
