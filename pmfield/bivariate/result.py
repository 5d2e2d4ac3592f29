"""What `fit_joint` returns."""

from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from pmfield.bivariate import marginals, records, regions
from pmfield.bivariate.average import find_contour_levels
from pmfield.bivariate.component import split_points
from pmfield.bivariate.draws import JointDraws, evaluate_at_points
from pmfield.bivariate.ensemble import Ensemble, draw_ensemble
from pmfield.bivariate.inference import JointContents
from pmfield.bivariate.information import compute_mutual_information
from pmfield.bivariate.integrals import Interval, integrate_rectangle
from pmfield.bivariate.row_removal import remove_rows
from pmfield.core.density import Density
from pmfield.core.estimate import Estimate
from pmfield.core.plane_table import PlaneTable
from pmfield.data.points import read_points
from pmfield.data.table import describe_omitted_rows
from pmfield.data.time_encoding import NUMERIC_ENCODING, TimeEncoding
from pmfield.inference.averaging import sum_weights_by_name
from pmfield.io import storage
from pmfield.kernels.compile import Array
from pmfield.results.base import Result
from pmfield.results.dated import DatedFit, decode_times
from pmfield.results.fit import Fit
from pmfield.univariate.row_removal import require_size
from pmfield.validation import (
    MAX_DRAWN_VALUES,
    RandomState,
    as_draw_count,
    as_floats,
    as_probability,
    as_whole_number,
    raise_if_any,
)

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SUMMARY_DRAWS = 500
_VALUES_PER_DRAW = 20_000  # About the number of nodes that normalise one.
_STRONG_EVIDENCE = 3.0  # A log Bayes factor, on the scale of Kass and Raftery.


class JointFit(Result):
    """A distribution of two columns, with its posterior, from `fit_joint` or `load`.

    `probability`, `marginal`, `conditional`, `rvs` and `mutual_information` describe
    the values as they are recorded, with any point masses and coarse rounding. `pdf`
    and `band` describe a continuous density, in which a point mass is a narrow ridge.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=300)
    >>> joint = pmf.fit_joint((x, x + rng.normal(size=300)))
    >>> joint.names
    ('x', 'y')
    >>> joint.log_dependence > 3
    True
    """

    _record_kind = "joint"

    def __init__(self, contents: JointContents) -> None:
        self.contents = contents
        self._marginals: dict[int, Fit] = {}

    def __repr__(self) -> str:
        log_factor = self.log_dependence
        if log_factor > _STRONG_EVIDENCE:
            verdict = "are dependent"
        else:
            verdict = "seem independent" if log_factor < 0 else "may be dependent"
        lines = [
            f"Joint fit of {self.size:.6g} points in {' and '.join(self.names)}",
            f"The columns {verdict}: the log Bayes factor is {log_factor:.1f}.",
        ]
        return "\n  ".join(lines + self.notes)

    @property
    def notes(self) -> list[str]:
        """What was found out about the data."""
        notes = []
        for index, (name, step, _, encoding) in enumerate(self.contents.columns):
            if step:
                text = encoding.difference_encoding.format_value(step, digits=6)
                notes.append(f"The values of {name!r} are rounded to a step of {text}.")
            column = self.contents.axes.pair[self._find_latent_axis(index)].column
            if column is not None and (mass := column.atoms.masses.sum()) > 0.005:
                notes.append(f"Point masses hold {mass:.0%} of the values of {name!r}.")
        return notes + list(describe_omitted_rows(self.contents.omitted_count))

    @property
    def days(self) -> JointFit:
        """The same fit, with any dates or durations as numbers of days."""
        if not any(encoding.is_temporal for encoding in self._time_encodings):
            return self
        x, y = (
            c._replace(time_encoding=NUMERIC_ENCODING) for c in self.contents.columns
        )
        return JointFit(self.contents._replace(columns=(x, y)))

    @property
    def names(self) -> tuple[str, str]:
        """The names of the two columns."""
        return self.contents.columns[0].name, self.contents.columns[1].name

    @property
    def size(self) -> float:
        """The effective sample size, allowing for weights, duplicates and chains."""
        return self.contents.size

    @property
    def log_evidence(self) -> float:
        """The log probability of the points, as a density in their units."""
        return self.contents.log_evidence

    @property
    def log_dependence(self) -> float:
        """The log Bayes factor for dependence against independence, from the ranks."""
        return self.contents.get_log_dependence()

    @property
    def weights(self) -> dict[str, float]:
        """The posterior weight of each model that has any, heaviest first."""
        average = self.contents.average
        return sum_weights_by_name(
            (c.name for c in average.components), average.weights
        )

    @property
    def summary_draws(self) -> JointDraws:
        """The 500 seeded draws behind the band and every `Estimate`."""
        return JointDraws(self.contents, self._ensemble)

    def logpdf(self, points: ArrayLike) -> Array:
        """Evaluate the log of `pdf`.

        Parameters
        ----------
        points
            An array of shape (..., 2), or a table with the two columns.

        Returns
        -------
        ndarray
            Of shape (...). It is -inf outside the bounds.
        """
        return evaluate_at_points(self.contents, self.contents.average.logpdf, points)

    def pdf(self, points: ArrayLike) -> Array:
        """Evaluate the estimate of the density.

        Parameters
        ----------
        points
            An array of shape (..., 2), or a table with the two columns.

        Returns
        -------
        ndarray
            Of shape (...). It is 0 outside the bounds.

        Examples
        --------
        >>> joint = pmf.fit_joint(np.random.default_rng(0).normal(size=(300, 2)))
        >>> joint.pdf([[0, 0], [3, 3]]).round(1)
        array([0.2, 0. ])
        """
        return np.exp(self.logpdf(points))

    def rvs(
        self,
        size: int | tuple[int, ...] | None = None,
        random_state: RandomState = None,
    ) -> Array | pd.DataFrame:
        """Draw random points from the estimate.

        Parameters
        ----------
        size
            The number or shape of the points. The default is one point.
        random_state
            A seed or a generator.

        Returns
        -------
        ndarray or DataFrame
            Of shape (*size, 2). If a column holds dates or durations, an integer `size`
            gives a DataFrame.

        Examples
        --------
        >>> joint = pmf.fit_joint(np.random.default_rng(0).normal(size=(300, 2)))
        >>> joint.rvs(5, random_state=0).shape
        (5, 2)
        """
        lengths = [] if size is None else np.atleast_1d(size).tolist()
        shape = [as_whole_number(n, "size", 0, MAX_DRAWN_VALUES) for n in lengths]
        count = np.prod([1, *shape], dtype=object)
        count = as_whole_number(count, "size", 0, MAX_DRAWN_VALUES // 10)
        rng = np.random.default_rng(random_state)
        points = self.contents.average.sample_points(count, rng)
        for index, axis in enumerate(self.contents.axes.pair):
            if axis.column is None:
                points[index] = axis.from_latent(points[index])
            else:
                quantiles = self._latent_marginals[index].cdf(points[index])
                points[index] = axis.from_recorded_quantiles(quantiles)
        points = self.contents.axes.reorder(points)
        if not any(encoding.is_temporal for encoding in self._time_encodings):
            return points.T.reshape(*shape, 2)
        import pandas as pd

        columns = map(TimeEncoding.decode, self._time_encodings, points, strict=True)
        frame = pd.DataFrame(dict(zip(self.names, columns, strict=True)))
        return frame if len(shape) == 1 else frame.to_numpy(object).reshape(*shape, 2)

    def band(self, points: ArrayLike, prob: float = 0.9) -> tuple[Array, Array]:
        """Compute the pointwise credible band of the density.

        Parameters
        ----------
        points
            As in `pdf`.
        prob
            The probability that the band holds the density at each point.

        Returns
        -------
        lower, upper : ndarray
            The ends of the band, which always holds the estimate.

        Examples
        --------
        >>> joint = pmf.fit_joint(np.random.default_rng(0).normal(size=(300, 2)))
        >>> lower, upper = joint.band([0, 0])
        >>> bool(lower < 1 / (2 * np.pi) < upper)
        True
        """
        tail = (1 - as_probability(prob)) / 2

        def compute_quantiles(latent: Array) -> Array:
            blocks = map(self._ensemble.logpdf, split_points(latent))
            return np.hstack([np.quantile(b, [tail, 1 - tail], axis=0) for b in blocks])

        lower, upper = evaluate_at_points(self.contents, compute_quantiles, points)
        estimate = self.logpdf(points)
        return np.exp(np.minimum(lower, estimate)), np.exp(np.maximum(upper, estimate))

    def draws(
        self, size: int = SUMMARY_DRAWS, random_state: RandomState = None
    ) -> JointDraws:
        """Draw densities from the posterior.

        Parameters
        ----------
        size
            The number of draws.
        random_state
            A seed or a generator.

        Returns
        -------
        JointDraws

        Examples
        --------
        >>> joint = pmf.fit_joint(np.random.default_rng(0).normal(size=(300, 2)))
        >>> joint.draws(10, random_state=0)
        JointDraws(10 densities)
        """
        size = as_draw_count(size, _VALUES_PER_DRAW)
        rng = np.random.default_rng(random_state)
        return JointDraws(
            self.contents, draw_ensemble(self.contents.average, size, rng)
        )

    def marginal(self, axis: int | str) -> Fit | DatedFit:
        """Return the distribution of one column, with the other integrated out.

        Parameters
        ----------
        axis
            0, 1 or the name of a column.

        Returns
        -------
        Fit or DatedFit
            For a column with point masses, coarse rounding or gross outliers, this is
            `fit` of that column.

        Examples
        --------
        >>> joint = pmf.fit_joint(np.random.default_rng(0).normal(size=(300, 2)))
        >>> round(joint.marginal("y").std())
        1
        """
        position = self._find_column(axis)
        name, _, observations, encoding = self.contents.columns[position]
        if position not in self._marginals:
            index = self._find_latent_axis(position)
            fit = self.contents.axes.pair[index].column
            if fit is None:
                fit = marginals.compute_marginal(
                    self.contents, self._ensemble, index, observations
                )
                fit = Fit(fit.contents._replace(size=fit.size or self.size))
            self._marginals[position] = Fit(fit.contents._replace(name=name))
        return decode_times(self._marginals[position], encoding)

    def conditional(self, axis: int | str, given: Any) -> Fit | DatedFit:
        """Return the distribution of one column, given the value of the other.

        Parameters
        ----------
        axis
            0, 1 or the name of the column to describe.
        given
            One value of the other column.

        Returns
        -------
        Fit or DatedFit

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> x = rng.normal(size=300)
        >>> joint = pmf.fit_joint((x, 2 * x + rng.normal(size=300)))
        >>> round(joint.conditional("y", given=1.0).mean())
        2
        """
        position = self._find_column(axis)
        index = self._find_latent_axis(position)
        name, _, _, encoding = self.contents.columns[position]
        value = as_floats(
            self._time_encodings[1 - position].encode(given, "given"), "given"
        )
        lower, upper, periodic = self.contents.axes.pair[1 - index].support
        if value.ndim or not (
            np.isfinite(value) and (periodic or lower <= value <= upper)
        ):
            raise ValueError(
                f"given must be one finite number within {(lower, upper)}, not {given}."
            )
        fit = marginals.compute_conditional(
            self.contents, self._ensemble, index, value, self._latent_marginals
        )
        return decode_times(Fit(fit.contents._replace(name=name)), encoding)

    def probability(
        self, lower: Sequence[Any] | None = None, upper: Sequence[Any] | None = None
    ) -> Estimate:
        """Estimate the probability that lower < (x, y) <= upper.

        Parameters
        ----------
        lower, upper
            The corners (x, y) of a rectangle, where None is no limit. On a circle a
            range runs onwards from its lower end.

        Returns
        -------
        Estimate

        Examples
        --------
        >>> joint = pmf.fit_joint(np.random.default_rng(0).normal(size=(300, 2)))
        >>> round(float(joint.probability(lower=(0, None))), 1)
        0.5
        """
        corners = [
            _read_corner(lower, "lower", -np.inf, self._time_encodings),
            _read_corner(upper, "upper", np.inf, self._time_encodings),
        ]
        axes = self.contents.axes
        limits = axes.reorder(np.array(corners).T)
        x_ranges, y_ranges = (
            axis.split_range(a, b, marginal)
            for axis, (a, b), marginal in zip(
                axes.pair, limits, self._latent_marginals, strict=True
            )
        )
        # Dividing by the same rule's total cancels most of its error.
        masses = self._integrate(x_ranges, y_ranges) / self._total_masses
        return Estimate(np.minimum(masses, 1))

    def levels(self, prob: ArrayLike = (0.68, 0.95)) -> Array:
        """Find the contour levels of highest-density regions.

        Parameters
        ----------
        prob
            The mass of each region.

        Returns
        -------
        ndarray
            Each region is where `pdf` is at least its level.

        Examples
        --------
        >>> joint = pmf.fit_joint(np.random.default_rng(0).normal(size=(300, 2)))
        >>> joint.levels([0.5, 0.95]).round(2)
        array([0.08, 0.01])
        """
        probabilities = as_floats(prob, "prob")
        is_invalid = ~((probabilities > 0) & (probabilities < 1))
        raise_if_any(is_invalid, "probabilities", "do not lie between 0 and 1")
        average, axes = self.contents.average, self.contents.axes
        nodes, masses = average.nodes
        logs = average.logpdf(nodes)
        logs += axes.compute_log_jacobian(axes.from_latent(nodes), nodes)
        return np.exp(find_contour_levels(logs, masses, probabilities))

    def region(self, prob: float = 0.95) -> regions.Region:
        """Find the highest-density region of the estimate, with its area and outline.

        Parameters
        ----------
        prob
            The mass of the region.

        Returns
        -------
        Region
            Its `level` is the density on its edge, and its `area` is in the product of
            the columns' units. Its `polygons` are closed outlines of the shape
            (vertices, 2), which run clockwise around a hole and else anticlockwise.
            Dates and durations are numbers of days.

        Examples
        --------
        >>> joint = pmf.fit_joint(np.random.default_rng(0).normal(size=(300, 2)))
        >>> region = joint.region(0.5)
        >>> round(region.area), len(region.polygons)
        (4, 1)
        """
        level = float(self.levels(as_probability(prob)))
        return regions.trace_region(self._table, level)

    def mutual_information(self) -> Estimate:
        """Estimate the mutual information of the two columns.

        Returns
        -------
        Estimate
            In nats. The draws in which the columns are independent give 0.

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> x = rng.normal(size=300)
        >>> joint = pmf.fit_joint((x, x + rng.normal(size=300)))
        >>> round(float(joint.mutual_information()), 1)
        0.4
        """
        return Estimate(compute_mutual_information(self.contents, self._ensemble))

    def plot(self, figure: Figure | None = None, **options: Any) -> Figure:
        """Draw the highest-density regions, with the marginals beside them.

        Parameters
        ----------
        figure
            The figure to draw in. The default is a new one. If it holds such a plot,
            this fit is added to it.
        **options
            As in `plot_contours`.

        Returns
        -------
        Figure

        Examples
        --------
        >>> joint = pmf.fit_joint(np.random.default_rng(0).normal(size=(100, 2)))
        >>> len(joint.plot(band=None).axes)
        3
        """
        from pmfield.bivariate.plots import plot_joint

        return plot_joint(self, figure, **options)

    def plot_contours(self, ax: Axes | None = None, **options: Any) -> Axes:
        """Draw the highest-density regions and the data.

        Parameters
        ----------
        ax
            The axes to draw on. The default is the current ones.
        **options
            `prob`, the mass of each region; `band`, the probability of the shading, or
            None; `filled`, for a plain shading without a band; `data` and `numbers`,
            which show the points and the masses; and `xlim`, `ylim`, `log`, `color` and
            `label`.

        Returns
        -------
        Axes

        Examples
        --------
        >>> joint = pmf.fit_joint(np.random.default_rng(0).normal(size=(100, 2)))
        >>> joint.plot_contours(prob=0.5, band=None).get_xlabel()
        'x'
        """
        from pmfield.bivariate.plots import plot_contours

        return plot_contours(self, ax, **options)

    def _to_record(self, include_rows: bool = True) -> storage.Record:
        if include_rows:
            return records.encode_joint(self.contents)
        require_size(self.size)
        return records.encode_joint(remove_rows(self.contents))

    @property
    def _time_encodings(self) -> tuple[TimeEncoding, TimeEncoding]:
        x, y = self.contents.columns
        return x.time_encoding, y.time_encoding

    def _swap_columns(self) -> JointFit:
        contents = self.contents
        return JointFit(
            contents._replace(
                axes=contents.axes._replace(is_swapped=not contents.axes.is_swapped),
                columns=contents.columns[::-1],
                plotted_points=contents.plotted_points[::-1],
            )
        )

    def _encode_points(self, points: ArrayLike) -> Array:
        return read_points(points, self.names, self._time_encodings)

    @cached_property
    def _table(self) -> PlaneTable:
        return regions.tabulate_density(self.days.contents)

    @cached_property
    def _ensemble(self) -> Ensemble:
        rng = np.random.default_rng(round(self.size))
        return draw_ensemble(self.contents.average, SUMMARY_DRAWS, rng)

    @cached_property
    def _latent_marginals(self) -> list[Density]:
        """The estimate's marginals. Only an axis with a `column` needs them exact."""
        return [
            axis.latent_density
            if axis.column is None
            else marginals.compute_latent_marginals(
                self.contents, marginals.NO_DRAWS, k
            )[0]
            for k, axis in enumerate(self.contents.axes.pair)
        ]

    @cached_property
    def _total_masses(self) -> Array:
        x, y = (margin.density.support() for margin in self.contents.average.margins)
        return self._integrate([x], [y])

    def _integrate(self, x_ranges: list[Interval], y_ranges: list[Interval]) -> Array:
        """Return each draw's mass in the product of these latent ranges."""
        masses = np.zeros(SUMMARY_DRAWS)
        for batch, x, y in product(self._ensemble.batches, x_ranges, y_ranges):
            masses[batch.draw_indices] += integrate_rectangle(batch, x, y)
        return masses

    def _find_column(self, axis: int | str) -> int:
        if isinstance(axis, str) and axis in self.names:
            return self.names.index(axis)
        if isinstance(axis, bool) or np.ndim(axis) or axis not in (0, 1):
            raise ValueError(f"axis must be 0, 1 or one of {self.names}, not {axis!r}.")
        return int(axis)

    def _find_latent_axis(self, position: int) -> int:
        return 1 - position if self.contents.axes.is_swapped else position


def restore_joint(record: storage.Record, version: int) -> JointFit:
    """Return the joint fit in a record. Every format has the same layout."""
    return JointFit(records.decode_joint(record))


def _read_corner(
    corner: Sequence[Any] | None,
    name: str,
    default: float,
    time_encodings: Sequence[TimeEncoding],
) -> Array:
    corner = (None, None) if corner is None else corner
    if not hasattr(corner, "__len__") or len(corner) != 2:
        raise ValueError(f"{name} must be a corner (x, y), not {corner!r}.")
    pairs = zip(time_encodings, corner, strict=True)
    limits = [
        default if x is None else encoding.encode(x, name) for encoding, x in pairs
    ]
    array = as_floats(limits, name)
    if array.ndim != 1 or np.isnan(array).any():
        raise ValueError(f"{name} must hold two numbers or None, not {corner!r}.")
    return array
