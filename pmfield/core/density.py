"""One distribution, with the methods of a frozen SciPy distribution."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pmfield.core.atoms import NO_ATOMS, Atoms, as_atoms
from pmfield.core.curve import Curve
from pmfield.core.quantizer import Quantizer
from pmfield.data.support import Support
from pmfield.kernels.compile import Array
from pmfield.validation import (
    MAX_DRAWN_VALUES,
    RandomState,
    as_curve,
    as_floats,
    as_probability,
    as_whole_number,
    raise_if_any,
    require_finite,
)

_MASS_ROUNDOFF = 1e-12


class Density:
    """A distribution: a continuous curve, any point masses, and any rounding.

    `pdf` and `logpdf` give the curve. Every other method describes the recorded value,
    which is a point mass or a draw from the curve after rounding.

    Beyond its last knots the curve falls as x^-12, so the moments are finite. For
    heavy-tailed data they say more about the sample's range than about the population.

    Parameters
    ----------
    knots
        Non-decreasing points, between which the log density is linear. On a circle, the
        first and the last are the bounds.
    logs
        The log density at the knots, up to a constant. The attribute has area 1.
    tails
        The scale of the power law beyond each end, or 0 at a bound.
    periodic
        Whether the ends are joined into a circle.
    atoms
        The values and the probabilities of the point masses.
    quantizer
        The rounding of the curve's values, as `fit` finds it.

    Examples
    --------
    >>> uniform = pmf.Density(knots=[0, 4], logs=[0, 0], tails=[0, 0])
    >>> print(uniform.pdf(1), uniform.cdf(1))
    0.25 0.25
    """

    def __init__(
        self,
        knots: ArrayLike,
        logs: ArrayLike,
        tails: ArrayLike,
        periodic: bool = False,
        atoms: Atoms = NO_ATOMS,
        quantizer: Quantizer | None = None,
    ) -> None:
        curve = Curve(*as_curve(knots, logs, tails, periodic))
        atoms = as_atoms(atoms) if len(atoms.values) else NO_ATOMS
        self._set_components(curve, bool(periodic), atoms, quantizer)

    def _set_components(
        self, curve: Curve, periodic: bool, atoms: Atoms, quantizer: Quantizer | None
    ) -> None:
        self._curve = curve
        self.knots, self.logs, self.tails = curve.knots, curve.logs, curve.tails
        self.periodic = periodic
        self.atoms = atoms
        self.quantizer = quantizer
        area = 1 - float(atoms.masses.sum()) if atoms.values.size else 1.0
        self._area = area if area > _MASS_ROUNDOFF else 0.0  # Under `pdf`.

    def __getstate__(self) -> dict[str, Any]:
        names = "knots", "logs", "tails", "periodic", "atoms", "quantizer"
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        curve = Curve(state["knots"], state["logs"], state["tails"])
        quantizer = state.get("quantizer")  # Pickles of format 3 have none.
        self._set_components(curve, state["periodic"], state["atoms"], quantizer)

    def support(self) -> tuple[float, float]:
        """Return the bounds.

        Returns
        -------
        lower, upper : float
            Infinite on an unbounded side.

        Examples
        --------
        >>> pmf.Density([0, 4], [0, -3], [0, 1]).support()
        (0.0, inf)
        """
        lower = -np.inf if self.tails[0] else float(self.knots[0])
        return lower, np.inf if self.tails[1] else float(self.knots[-1])

    def logpdf(self, x: ArrayLike) -> Array:
        """Return the log of `pdf`.

        Parameters
        ----------
        x
            Points, in any shape.

        Returns
        -------
        ndarray
            Finite everywhere within the bounds, unless the atoms have all the mass.

        Examples
        --------
        >>> pmf.Density([0, 1], [0, 0], [0, 0]).logpdf([0.5, 2])
        array([  0., -inf])
        """
        x = as_floats(x, "x")
        if self.periodic:
            x = Support(*self.support(), True).wrap(x)
        logs = self._curve.logpdf(x)
        if self._area == 1:
            return logs
        return logs + (np.log(self._area) if self._area else -np.inf)

    def pdf(self, x: ArrayLike) -> Array:
        """Return the density of the curve, before any rounding.

        Parameters
        ----------
        x
            Points, in any shape. On a circle they are wrapped.

        Returns
        -------
        ndarray
            Its integral is 1 minus the mass of the atoms.

        Examples
        --------
        >>> pmf.Density([0, 4], [0, 0], [0, 0]).pdf([1, 5])
        array([0.25, 0.  ])
        """
        return np.exp(self.logpdf(x))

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
        k = Support(*self.support(), self.periodic).wrap(as_floats(k, "k"))
        masses = self.atoms.mass_at(k)
        if self.quantizer is not None:
            lower = self.quantizer.find_lower_edge(k)
            upper = self.quantizer.find_upper_edge(k)
            # Outside the cells, the two edges differ by the tolerance alone.
            has_cell = (upper > k) | (lower < k - 3 * self.quantizer.tolerance)
            cell_masses = _subtract_tails(self._line_curve, lower, upper)
            masses = masses + self._area * cell_masses * has_cell
        return masses[()]

    def cdf(self, x: ArrayLike) -> Array:
        """Return the probability of a recorded value of `x` or less.

        Parameters
        ----------
        x
            Thresholds, in any shape.

        Returns
        -------
        ndarray
            On a circle it runs from 0 to 1 between the bounds.

        Examples
        --------
        >>> pmf.Density([0, 4], [0, 0], [0, 0]).cdf([1, 5])
        array([0.25, 1.  ])
        """
        x = as_floats(x, "x")
        below = self._line_curve.cdf(self._find_upper_edge(x))
        if not self.atoms.values.size:
            return below
        atom_masses = self._atom_totals[self._count_atoms(x)]
        return np.minimum(self._area * below + atom_masses, 1.0)

    def sf(self, x: ArrayLike) -> Array:
        """Return the probability of a recorded value above `x`.

        Parameters
        ----------
        x
            Thresholds, in any shape.

        Returns
        -------
        ndarray
            1 - cdf(x), with full precision in the upper tail.

        Examples
        --------
        >>> pmf.Density([0, 4], [0, 0], [0, 0]).sf([1, 5])
        array([0.75, 0.  ])
        """
        x = as_floats(x, "x")
        above = self._line_curve.sf(self._find_upper_edge(x))
        if not self.atoms.values.size:
            return above
        return self._area * above + self._atom_remainders[self._count_atoms(x)]

    def mass_between(self, lower: ArrayLike, upper: ArrayLike) -> Array:
        """Return the probability of a recorded value in (lower, upper].

        Parameters
        ----------
        lower, upper
            The ends, which broadcast together and may be infinite. On a circle, a range
            runs onwards from `lower` and may cross the bounds.

        Returns
        -------
        ndarray

        Examples
        --------
        >>> print(pmf.Density([0, 4], [0, 0], [0, 0], True).mass_between(3, 1))
        0.5
        """
        lower, upper = as_floats(lower, "lower"), as_floats(upper, "upper")
        if not self.periodic:
            return _subtract_tails(self, lower, upper)
        circle = Support(*self.support(), True)
        # An infinite end stands for the bound, and includes a value on that bound.
        start = np.where(np.isinf(lower), circle.lower, lower)
        end = np.where(np.isinf(upper), np.nextafter(circle.upper, -np.inf), upper)
        is_full_turn = end - start >= circle.length
        is_empty = np.isinf(upper) & (lower == circle.upper)
        lower = np.where(is_empty, np.inf, circle.wrap(lower))
        upper = circle.wrap(upper)
        masses = _subtract_tails(self, lower, upper) + (lower > upper)
        return np.where(is_full_turn, 1.0, masses)[()]

    def logcdf(self, x: ArrayLike) -> Array:
        """Return the log of `cdf`.

        Parameters
        ----------
        x
            Thresholds, in any shape.

        Returns
        -------
        ndarray

        Examples
        --------
        >>> pmf.Density([0, 4], [0, 0], [0, 0]).logcdf([0, 4])
        array([-inf,   0.])
        """
        with np.errstate(divide="ignore"):
            return np.log(self.cdf(x))

    def logsf(self, x: ArrayLike) -> Array:
        """Return the log of `sf`.

        Parameters
        ----------
        x
            Thresholds, in any shape.

        Returns
        -------
        ndarray

        Examples
        --------
        >>> pmf.Density([0, 4], [0, 0], [0, 0]).logsf([0, 4])
        array([  0., -inf])
        """
        with np.errstate(divide="ignore"):
            return np.log(self.sf(x))

    def ppf(self, q: ArrayLike) -> Array:
        """Return the least recorded value whose `cdf` reaches `q`.

        Parameters
        ----------
        q
            Probabilities, in any shape.

        Returns
        -------
        ndarray
            NaN where `q` is outside [0, 1].

        Examples
        --------
        >>> pmf.Density([0, 4], [0, 0], [0, 0]).ppf([0.25, 1])
        array([1., 4.])
        """
        return self._invert_tail(as_floats(q, "q"), is_upper=False)

    def isf(self, q: ArrayLike) -> Array:
        """Return the least recorded value whose `sf` is at most `q`.

        Parameters
        ----------
        q
            Probabilities, in any shape.

        Returns
        -------
        ndarray
            ppf(1 - q), with full precision in the upper tail.

        Examples
        --------
        >>> pmf.Density([0, 4], [0, 0], [0, 0]).isf([0.25, 0])
        array([3., 4.])
        """
        return self._invert_tail(as_floats(q, "q"), is_upper=True)

    def rvs(
        self,
        size: int | tuple[int, ...] | None = None,
        random_state: RandomState = None,
    ) -> Array:
        """Draw new recorded values.

        Parameters
        ----------
        size
            The shape of the result. None gives one number.
        random_state
            A seed or a NumPy generator.

        Returns
        -------
        ndarray

        Examples
        --------
        >>> pmf.Density([0, 4], [0, 0], [0, 0]).rvs(3, random_state=0).round(1)
        array([2.5, 1.1, 0.2])
        """
        if size is not None:
            count = np.prod(np.array(np.atleast_1d(size).tolist(), dtype=object))
            as_whole_number(count, "size", 0, MAX_DRAWN_VALUES)
        return self.ppf(np.random.default_rng(random_state).random(size))

    def interval(self, confidence: ArrayLike) -> tuple[Array, Array]:
        """Return the central range that holds a given probability.

        Parameters
        ----------
        confidence
            The probability, in any shape.

        Returns
        -------
        lower, upper : ndarray

        Examples
        --------
        >>> print(*pmf.Density([0, 4], [0, 0], [0, 0]).interval(0.5))
        1.0 3.0
        """
        confidence = as_floats(confidence, "confidence")
        is_invalid = (confidence < 0) | (confidence > 1)
        raise_if_any(is_invalid, "confidence levels", "lie outside [0, 1]")
        tail_probability = (1 - confidence) / 2
        return self.ppf(tail_probability), self.isf(tail_probability)

    def hdi(self, prob: float = 0.9) -> Array:
        """Return the highest-density region: the shortest set of a given probability.

        Parameters
        ----------
        prob
            The least probability of the set.

        Returns
        -------
        ndarray of shape (k, 2)
            Closed intervals, in increasing order. Atoms enter first, from the largest,
            as intervals of length 0. On a circle, one may be split at the bounds.

        Examples
        --------
        >>> pmf.Density([-9, 0, 9], [-9, 0, -9], [0, 0]).hdi(0.9).round(1)
        array([[-2.3,  2.3]])
        """
        prob, (values, masses) = as_probability(prob), self.atoms
        order = np.argsort(-masses, kind="stable")
        points = values[order[masses[order].cumsum() - masses[order] < prob]]
        regions = np.empty((0, 2))
        if self._area and prob > masses.sum():
            regions = self._find_curve_regions((prob - masses.sum()) / self._area)
        is_covered = (points[:, None] >= regions[:, 0]) & (
            points[:, None] <= regions[:, 1]
        )
        points = points[~is_covered.any(axis=1)]
        regions = np.vstack([regions, np.column_stack([points, points])])
        return regions[regions[:, 0].argsort()]

    def expect(
        self,
        func: Callable[[Any], ArrayLike] | None = None,
        lb: float | None = None,
        ub: float | None = None,
        conditional: bool = False,
    ) -> float:
        """Return the expected value of a function of the recorded value.

        Parameters
        ----------
        func
            A function of one number or, which is faster, of an array. By default, x.
        lb, ub
            The closed range to integrate over. By default, the whole support.
        conditional
            Whether to divide by the probability of that range.

        Returns
        -------
        float

        Examples
        --------
        >>> uniform = pmf.Density([0, 4], [0, 0], [0, 0])
        >>> round(uniform.expect(lambda x: x**2, lb=1, conditional=True), 6)
        7.0
        """
        if lb is None and ub is None:
            x, weights = self._quadrature
        else:
            lower = np.array(-np.inf if lb is None else lb, float)
            upper = np.array(np.inf if ub is None else ub, float)
            edges = self._find_lower_edge(lower), self._find_upper_edge(upper)
            x, weights = self._build_quadrature(np.array(edges))
            is_inside = (x >= lower - self._tolerance) & (x <= upper + self._tolerance)
            x, weights = x[is_inside], weights[is_inside]
        values = x if func is None else _evaluate_elementwise(func, x)
        return float(weights @ values / (weights.sum() if conditional else 1.0))

    def expect_parts(self, smooth: Callable[[Array], Array], at_atoms: Array) -> float:
        """Return an expected value that treats the curve and the atoms separately.

        Parameters
        ----------
        smooth
            A vectorised function on the curve, before any rounding.
        at_atoms
            The value for each atom.

        Returns
        -------
        float

        Examples
        --------
        >>> uniform = pmf.Density([0, 4], [0, 0], [0, 0])
        >>> round(uniform.expect_parts(uniform.logpdf, np.empty(0)), 3)
        -1.386
        """
        x, weights = self._curve.build_quadrature(self._area)
        masses, has_mass = self.atoms.masses, self.atoms.masses > 0
        on_curve = weights @ smooth(x) if self._area else 0.0
        return float(on_curve + masses[has_mass] @ at_atoms[has_mass])

    def median(self) -> float:
        """Return the median.

        Returns
        -------
        float

        Examples
        --------
        >>> pmf.Density([0, 4], [0, 0], [0, 0]).median()
        2.0
        """
        return float(self.ppf(0.5))

    def mean(self) -> float:
        """Return the mean or, on a circle, the mean direction.

        Returns
        -------
        float

        Examples
        --------
        >>> round(pmf.Density([0, 4], [0, 0], [0, 0]).mean(), 6)
        2.0
        """
        if self.periodic:
            lower, upper = self.support()
            return lower + np.angle(self._resultant) / (2 * np.pi) % 1 * (upper - lower)
        # An origin among the values avoids cancellation if they have a large offset.
        x, weights = self._quadrature
        origin = x[weights.argmax()]
        return float(origin + weights @ (x - origin))

    def std(self) -> float:
        """Return the standard deviation or, on a circle, the circular one.

        Returns
        -------
        float

        Examples
        --------
        >>> round(pmf.Density([0, 4], [0, 0], [0, 0]).std(), 3)
        1.155
        """
        if not self.periodic:
            return self._compute_moments()[1]
        radians = np.sqrt(-2 * np.log(min(max(abs(self._resultant), 1e-300), 1)))
        return float(radians * (self.knots[-1] - self.knots[0]) / (2 * np.pi))

    def var(self) -> float:
        """Return the square of `std`.

        Returns
        -------
        float

        Examples
        --------
        >>> round(pmf.Density([0, 6], [0, 0], [0, 0]).var(), 6)
        3.0
        """
        sd = self.std()
        return sd * sd  # This overflows to inf, where a power would raise an error.

    def moment(self, order: int) -> float:
        """Return the mean of x ** order.

        Parameters
        ----------
        order
            A whole number from 0 to 8.

        Returns
        -------
        float

        Examples
        --------
        >>> round(pmf.Density([0, 4], [0, 0], [0, 0]).moment(3), 6)
        16.0
        """
        order = as_whole_number(order, "order", 0, 8)
        return self.expect(lambda x: x**order)

    def stats(self, moments: str = "mv") -> float | tuple[float, ...]:
        """Return any of the mean, the variance, the skewness and the excess kurtosis.

        Parameters
        ----------
        moments
            Letters from "mvsk" or, on a circle, from "mv".

        Returns
        -------
        float or tuple of float
            One number for each letter, in the order "mvsk".

        Examples
        --------
        >>> np.round(pmf.Density([0, 6], [0, 0], [0, 0]).stats("mvk"), 6)
        array([ 3. ,  3. , -1.2])
        """
        if not moments or set(moments) - set("mv" if self.periodic else "mvsk"):
            raise ValueError(
                f'moments must be from "mvsk" ("mv" on a circle), not {moments!r}.'
            )
        values = {"m": self.mean(), "v": self.var()}
        if not self.periodic:
            values["s"], values["k"] = self._compute_moments()[2:]
        chosen = tuple(value for letter, value in values.items() if letter in moments)
        return chosen if len(chosen) > 1 else chosen[0]

    def _compute_moments(self) -> tuple[float, float, float, float]:
        """Return the mean, sd, skewness and excess kurtosis, without overflow."""
        x, weights = self._quadrature
        mean, length = self.mean(), self.knots[-1] - self.knots[0]
        scores = (x - mean) / length
        sd = math.sqrt(weights @ (scores * scores))
        scores /= sd or np.nan
        cubes = weights * scores * scores * scores
        return mean, float(sd * length), float(cubes.sum()), float(cubes @ scores - 3)

    def _invert_tail(self, q: Array, is_upper: bool) -> Array:
        curve, quantizer = self._line_curve, self.quantizer
        invert = curve.isf if is_upper else curve.ppf
        if not self.atoms.values.size:
            return invert(q) if quantizer is None else quantizer.quantize(invert(q))[()]
        # The atoms in order from the chosen end. The tail's mass jumps at each of them.
        direction = -1 if is_upper else 1
        values, masses = self.atoms.values[::direction], self.atoms.masses[::direction]
        edges = self._find_upper_edge(values)
        totals = np.append(0.0, masses.cumsum())
        tail_masses = curve.sf(edges) if is_upper else curve.cdf(edges)
        jump_ends = self._area * tail_masses + totals[1:]
        passed_count = jump_ends.searchsorted(q, "right" if is_upper else "left")
        index = np.minimum(passed_count, values.size - 1)
        is_atom = (passed_count < values.size) & (q >= (jump_ends - masses)[index])
        x = invert(np.clip((q - totals[passed_count]) / (self._area or 1), 0, 1))
        if quantizer is not None:
            x = quantizer.quantize(x)
        x = np.where(is_atom | (self._area == 0), values[index], x)
        return np.where((q >= 0) & (q <= 1), x, np.nan)[()]

    def _find_curve_regions(self, probability: float) -> Array:
        """Return the highest-density region of the curve alone, as recorded values."""
        from scipy.optimize import brentq

        curve, quantizer = self._line_curve, self.quantizer

        def find_edges(log_level: float) -> Array:
            lower, upper = curve.find_superlevel_set(log_level).T
            edges = np.c_[self._find_lower_edge(lower), self._find_upper_edge(upper)]
            return edges[edges[:, 0] < edges[:, 1]]

        def compute_excess(log_level: float) -> float:
            return float(np.diff(curve.cdf(find_edges(log_level))).sum() - probability)

        log_level = max(curve.logs.min(), curve.logs.max() - 700)
        if compute_excess(log_level) > 0:
            log_level = brentq(compute_excess, log_level, curve.logs.max() + 1e-9)
        if quantizer is None:
            return find_edges(log_level)
        # The excess is a step function, and the level must be on its positive side.
        edges = find_edges(log_level - 1e-10)
        is_gap = np.r_[True, edges[1:, 0] > edges[:-1, 1], True]
        edges = np.c_[edges[is_gap[:-1], 0], edges[is_gap[1:], 1]]
        edges = edges.clip(curve.knots[0], curve.knots[-1])
        edges[:, 0] += 1e-4 * np.diff(edges)[:, 0].clip(max=quantizer.step or np.inf)
        return quantizer.quantize(edges)

    def _find_upper_edge(self, x: Array) -> Array:
        return x if self.quantizer is None else self.quantizer.find_upper_edge(x)

    def _find_lower_edge(self, x: Array) -> Array:
        return x if self.quantizer is None else self.quantizer.find_lower_edge(x)

    def _count_atoms(self, x: Array) -> Any:
        """Return the number of atoms at or below each x."""
        return self.atoms.values.searchsorted(x + self._tolerance, "right")

    def _build_quadrature(self, breaks: Array | None = None) -> tuple[Array, Array]:
        """Return recorded values and their masses. No node's span crosses `breaks`."""
        curve, quantizer = self._line_curve, self.quantizer
        if breaks is not None:
            curve = curve.insert_knots(breaks)
        if quantizer is not None:
            mode = curve.knots[curve.logs.argmax()]
            curve = curve.insert_knots(quantizer.list_edges(mode))
        x, weights = curve.build_quadrature(self._area)
        if quantizer is not None:
            x = quantizer.quantize(x)
        if not self.atoms.values.size:
            return x, weights
        return np.append(x, self.atoms.values), np.append(weights, self.atoms.masses)

    @property
    def _tolerance(self) -> float:
        return 0.0 if self.quantizer is None else self.quantizer.tolerance

    @cached_property
    def _line_curve(self) -> Curve:
        """The curve on a line. A circle is cut where that splits no rounding cell."""
        if self.periodic and self.quantizer is not None:
            return self._curve.rotate(self.quantizer.wrap_point)
        return self._curve

    @cached_property
    def _atom_totals(self) -> Array:
        return np.append(0.0, self.atoms.masses.cumsum())

    @cached_property
    def _atom_remainders(self) -> Array:
        return np.append(self.atoms.masses[::-1].cumsum()[::-1], 0.0)

    @cached_property
    def _quadrature(self) -> tuple[Array, Array]:
        return self._build_quadrature()

    @cached_property
    def _resultant(self) -> complex:
        x, weights = self._quadrature
        turns = (x - self.knots[0]) / (self.knots[-1] - self.knots[0])
        return complex(weights @ np.exp(2j * np.pi * turns))


NAMED_SUMMARIES = {"mean": Density.mean, "sd": Density.std, "median": Density.median}


def create_densities(
    knots: Array,
    logs: Array,
    tails: Array,
    periodic: bool,
    atoms: Atoms,
    quantizer: Quantizer | None,
) -> list[Density]:
    """Return a density for each row of `logs` and of `atoms.masses`, checked once."""
    first_atoms = Atoms(atoms.values, atoms.masses[0])
    first = Density(knots, logs[0], tails, periodic, first_atoms)
    require_finite(logs, "logs")
    require_finite(atoms.masses, "masses")
    densities = []
    for row, masses in zip(np.array(logs, float, order="C"), atoms.masses, strict=True):
        curve = Curve(first.knots, row, first.tails)
        row_atoms = Atoms(first.atoms.values, masses)
        densities.append(create_density(curve, first.periodic, row_atoms, quantizer))
    return densities


def create_density(
    curve: Curve,
    periodic: bool,
    atoms: Atoms = NO_ATOMS,
    quantizer: Quantizer | None = None,
) -> Density:
    """Return a `Density` that shares these parts, which are not checked."""
    density = Density.__new__(Density)
    density._set_components(curve, periodic, atoms, quantizer)
    return density


def _subtract_tails(distribution: Curve | Density, lower: Array, upper: Array) -> Array:
    """Return the mass in (lower, upper], from whichever tail is more precise."""
    below = distribution.cdf(lower)
    return np.where(
        below < 0.5,
        distribution.cdf(upper) - below,
        distribution.sf(lower) - distribution.sf(upper),
    )[()]


def _evaluate_elementwise(func: Callable[[Any], ArrayLike], x: Array) -> Array:
    """Apply a function that takes either an array or one number at a time."""
    try:
        values = np.asarray(func(x))
    except Exception:  # If `func` also fails on one number, that error is raised below.
        values = None
    if values is None or values.shape != x.shape:
        values = np.array([func(value) for value in x.tolist()])
    return values
