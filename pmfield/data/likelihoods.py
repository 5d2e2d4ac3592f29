"""`Likelihoods`: rows whose values are latent, and known only through a likelihood."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pmfield.data import likelihood_kinds as kinds
from pmfield.data.alignment import has_labels
from pmfield.data.containers import get_table_columns
from pmfield.data.reading import load_columns
from pmfield.data.support import Support
from pmfield.kernels.compile import Array
from pmfield.validation import as_floats, as_vector, raise_if_any, require_row_limit

# Where a noise distribution is tabulated: logits of its cdf, out to 1e-15.
_NOISE_LOGITS = np.sinh(np.linspace(-4.23, 4.23, 2001))
_NORMAL_INTERQUARTILE_RANGE = 1.3489795003921634
_MIN_FRACTION_IN_BOUNDS = 1e-15  # Of a row's likelihood. A normal's is this at 8 sd.


@dataclass(frozen=True, eq=False, repr=False)
class Likelihoods:
    """Rows that each hold the likelihood of one latent value.

    Build them with the `from_` methods, and pass them to `fit` in place of the values.
    Columns with an index are matched by label, and the index labels the results.

    Examples
    --------
    >>> rows = pmf.Likelihoods.from_binomial([3, 0, 12], [10, 4, 80])
    >>> rows
    Likelihoods(3 binomial rows)
    >>> rows.bounds
    (0.0, 1.0)
    """

    kind: kinds.Kind
    index: Any = None  # The labels of the rows as a pandas index, if they have any.

    def __post_init__(self) -> None:
        for array in self.kind:
            array.setflags(write=False)

    @classmethod
    def from_normal(
        cls, estimates: ArrayLike, standard_errors: ArrayLike
    ) -> Likelihoods:
        """Describe estimates that have normal errors.

        Parameters
        ----------
        estimates
            One for each row.
        standard_errors
            Positive: one for each row, or one for all.

        Returns
        -------
        Likelihoods

        Examples
        --------
        >>> pmf.Likelihoods.from_normal([0.3, -1.2], [0.5, 0.8])
        Likelihoods(2 normal rows)
        """
        columns = {"estimates": estimates, "standard errors": standard_errors}
        (values, errors), index = read_finite_columns(columns)
        raise_if_any(errors <= 0, "standard errors", "are not positive")
        return cls(kinds.Normal(values, errors), index)

    @classmethod
    def from_binomial(cls, successes: ArrayLike, trials: ArrayLike) -> Likelihoods:
        """Describe successes in trials. The latent value is a probability.

        Parameters
        ----------
        successes
            One number for each row.
        trials
            One number for each row, or one for all.

        Returns
        -------
        Likelihoods

        Examples
        --------
        >>> pmf.Likelihoods.from_binomial([18, 7], 45)
        Likelihoods(2 binomial rows)
        """
        (k, n), index = read_finite_columns({"successes": successes, "trials": trials})
        raise_if_any((k < 0) | (n < 0), "rows", "have negative successes or trials")
        raise_if_any(k > n, "rows", "have more successes than trials")
        return cls(kinds.Binomial(k, n), index)

    @classmethod
    def from_poisson(cls, counts: ArrayLike, exposure: ArrayLike = 1.0) -> Likelihoods:
        """Describe Poisson counts. The latent value is a rate per unit of exposure.

        Parameters
        ----------
        counts
            One for each row.
        exposure
            Positive: one for each row, or one for all.

        Returns
        -------
        Likelihoods

        Examples
        --------
        >>> pmf.Likelihoods.from_poisson([0, 4, 1], [1.5, 2.0, 0.5])
        Likelihoods(3 poisson rows)
        """
        (k, exposures), index = read_finite_columns(
            {"counts": counts, "exposures": exposure}
        )
        raise_if_any(k < 0, "counts", "are negative")
        raise_if_any(exposures <= 0, "exposures", "are not positive")
        return cls(kinds.Poisson(k, exposures), index)

    @classmethod
    def from_samples(cls, samples: Any, prior_density: Any = None) -> Likelihoods:
        """Describe each object by samples of its own posterior.

        Parameters
        ----------
        samples : array_like, sequence or mapping
            An array or a data frame of the shape (objects, draws), a sequence of arrays
            of any lengths, or a dict of arrays by label. Masked entries are left out.
            A DataArray may have the dimensions "chain" and "draw", and one more.
        prior_density : callable, object with `pdf`, or like `samples`, optional
            The prior under which the samples were drawn, or its density at each sample.
            The default is flat.

        Returns
        -------
        Likelihoods

        Examples
        --------
        >>> samples = np.random.default_rng(0).gamma(9, size=(20, 500))
        >>> pmf.Likelihoods.from_samples(samples, prior_density=lambda x: 1 / x)
        Likelihoods(20 samples rows)
        """
        values, sizes, index = _read_ragged(samples, "samples")
        raise_if_any(sizes < 2, "objects", "have fewer than 2 samples")
        densities = _evaluate_prior(prior_density, values, sizes, index)
        is_invalid = ~((densities > 0) & np.isfinite(densities))
        raise_if_any(is_invalid, "prior densities", "are not positive and finite")
        order = np.lexsort((values, np.repeat(np.arange(sizes.size), sizes)))
        weights = 1 / (densities * sizes.repeat(sizes))
        kind = kinds.Samples(values[order], weights[order], sizes)
        stops = sizes.cumsum()
        is_constant = kind.values[stops - sizes] == kind.values[stops - 1]
        raise_if_any(is_constant, "objects", "have samples that are all equal")
        return cls(kind, index)

    @classmethod
    def from_table(cls, points: ArrayLike, values: ArrayLike) -> Likelihoods:
        """Describe any likelihoods by their values on a grid.

        They are linear between the points, and the outer points bound the population.

        Parameters
        ----------
        points
            Distinct latent values, in any order.
        values
            The likelihoods, of the shape (rows, points). Each row's scale is arbitrary.

        Returns
        -------
        Likelihoods

        Examples
        --------
        >>> points = np.linspace(0, 1, 101)
        >>> pmf.Likelihoods.from_table(points, [points**2, 1 - points])
        Likelihoods(2 table rows)
        """
        x = as_vector(points, "points")
        _require_finite(x, "points")
        order = x.argsort()
        raise_if_any(np.diff(x[order], prepend=-np.inf) == 0, "points", "are repeats")
        flat, sizes, index = _read_ragged(values, "likelihoods")
        if x.size < 2 or (sizes != x.size).any():
            raise ValueError(
                f"values must have the shape (rows, points), with 2 or more points. "
                f"There are {x.size} points, and rows of length {np.unique(sizes)}."
            )
        raise_if_any(flat < 0, "likelihoods", "are negative", "Do not pass their logs.")
        table = flat.reshape(-1, x.size)[:, order]
        raise_if_any(~table.any(axis=1), "rows", "have a likelihood of 0 everywhere")
        return cls(kinds.Table(x[order], table), index)

    def __len__(self) -> int:
        is_tabulated = isinstance(self.kind, kinds.Samples | kinds.Table)
        return len(self.kind[-1 if is_tabulated else 0])

    def __repr__(self) -> str:
        return f"Likelihoods({len(self)} {type(self.kind).__name__.lower()} rows)"

    @property
    def bounds(self) -> tuple[float | None, float | None]:
        """The natural support of the latent values. None is an unbounded side."""
        match self.kind:
            case kinds.Binomial():
                return 0.0, 1.0
            case kinds.Poisson():
                return 0.0, None
            case kinds.Table(points):
                return float(points[0]), float(points[-1])
        return None, None

    def select(self, index: Any) -> Likelihoods:
        """Return a subset of the rows.

        Parameters
        ----------
        index : array_like or slice
            Positions, or a boolean for each row.

        Returns
        -------
        Likelihoods

        Examples
        --------
        >>> pmf.Likelihoods.from_poisson([0, 4, 1]).select([0, 2])
        Likelihoods(2 poisson rows)
        """
        positions = np.atleast_1d(np.arange(len(self))[index])
        labels = None if self.index is None else self.index[positions]
        return Likelihoods(self.kind.select(positions), labels)

    def estimate_values(self) -> tuple[Array, Array]:
        """Estimate each row's value from that row alone.

        Returns
        -------
        estimates, standard_errors : ndarray
            For samples and tables, the mean and the sd of the normalised likelihood.

        Examples
        --------
        >>> pmf.Likelihoods.from_poisson([3, 8], 2).estimate_values()
        (array([1.5, 4. ]), array([1. , 1.5]))
        """
        return self.kind.estimate_values()

    def compute_cell_averages(self, edges: ArrayLike) -> Array:
        """Return the mean of each row's likelihood over each cell.

        Parameters
        ----------
        edges
            The increasing edges of the cells. An infinite cell has a mean of 0.

        Returns
        -------
        ndarray of shape (rows, cells)

        Examples
        --------
        >>> pmf.Likelihoods.from_binomial([1], 1).compute_cell_averages([0, 0.5, 1])
        array([[0.25, 0.75]])
        """
        edges = as_floats(edges, "edges")
        return self.kind.integrate(edges) / np.diff(edges)


def build_noise_likelihoods(values: Array, noise: Any) -> Likelihoods:
    """Return the likelihoods of `values`, whose errors have a frozen distribution."""
    if not hasattr(noise, "pdf"):
        raise ValueError("noise must be a continuous distribution, with a pdf.")
    levels = np.array([0.5, 0.25, 0.75, 0.01, 0.99])[:, None]
    median, *quantiles = noise.ppf(levels)
    if median.size not in (1, values.size):
        raise ValueError(f"noise has {median.size} entries for {values.size} rows.")
    scales = (quantiles[1] - quantiles[0]) / _NORMAL_INTERQUARTILE_RANGE
    raise_if_any(~(scales > 0), "noise distributions", "have invalid parameters")
    shapes = (quantiles - median) / scales
    raise_if_any(
        ~np.isclose(shapes, shapes[:, :1]).all(axis=0),
        "noise distributions",
        "differ from the first in more than loc and scale",
        "Use Likelihoods.from_table.",
    )
    first = noise.dist(
        *(np.ravel(argument)[0] for argument in noise.args),
        **{name: np.ravel(argument)[0] for name, argument in noise.kwds.items()},
    )
    tails = 1 / (1 + np.exp(np.abs(_NOISE_LOGITS)))
    # The latent value is the recorded one less the error, so the shape is reflected.
    errors = np.where(_NOISE_LOGITS < 0, first.isf(tails), first.ppf(tails))
    is_finite = np.isfinite(errors)
    return Likelihoods(
        kinds.LocationScale(
            values - median,
            np.full(values.size, scales),
            np.maximum.accumulate((median[0] - errors[is_finite]) / scales[0]),
            _NOISE_LOGITS[is_finite],
        )
    )


def restrict_support(rows: Likelihoods, support: Support) -> Support:
    """Intersect `support` with the natural one. Raise if that excludes a whole row."""
    lower, upper = rows.bounds
    natural = -np.inf if lower is None else lower, np.inf if upper is None else upper
    bounds = max(support.lower, natural[0]), min(support.upper, natural[1])
    if bounds != natural:
        edges = np.maximum.accumulate([-np.inf, *bounds, np.inf])
        integrals = rows.kind.integrate(edges)
        raise_if_any(
            integrals[:, 1] <= _MIN_FRACTION_IN_BOUNDS * integrals.sum(axis=1),
            "rows",
            f"have no likelihood inside the bounds [{support[0]:g}, {support[1]:g}]",
        )
    return Support(*bounds, False)


def _require_finite(values: Array, noun: str) -> None:
    raise_if_any(~np.isfinite(values), noun, "are NaN, missing or infinite")


def get_row_labels(column: Any) -> Any:
    """Return the labels along the first axis of a pandas or xarray object, or None."""
    if not has_labels(column):
        return None
    is_pandas = hasattr(column, "iloc")
    return column.index if is_pandas else column.indexes.get(column.dims[0])


def read_finite_columns(columns: Mapping[str, Any]) -> tuple[list[Array], Any]:
    """Return finite copies of the first column's length, and the rows' labels."""
    columns = load_columns(columns)
    arrays: list[Array] = []
    for noun, column in columns.items():
        is_scalar = bool(arrays) and not np.ndim(column)
        array = as_floats(column, noun) if is_scalar else as_vector(column, noun)
        row_count = (arrays[0] if arrays else array).size
        if not (is_scalar or array.size == row_count):
            raise ValueError(f"There are {array.size} {noun} for {row_count} rows.")
        require_row_limit(row_count)
        arrays.append(np.full(row_count, array))
        _require_finite(arrays[-1], noun)
    indexes = map(get_row_labels, columns.values())
    return arrays, next((index for index in indexes if index is not None), None)


def _read_ragged(rows: Any, noun: str) -> tuple[Array, kinds.Positions, Any]:
    """Return the finite entries of all the rows, each row's length, and the labels."""
    if {"chain", "draw"} <= set(getattr(rows, "dims", ())):
        rows = rows.stack(sample=("chain", "draw"))
    index = get_row_labels(rows)
    if isinstance(rows, Mapping):
        import pandas as pd

        index, rows = pd.Index(list(rows)), list(rows.values())
    elif (columns := get_table_columns(rows)) is not None:
        loaded = load_columns(columns).values()
        rows = np.column_stack([as_vector(column, noun) for column in loaded])
    elif hasattr(rows, "__array__"):
        rows = np.asanyarray(rows)
    if type(rows) is np.ndarray and rows.ndim == 2:
        values, sizes = as_floats(rows, noun).ravel(), np.full(*rows.shape)
    elif np.iterable(rows) and all(np.ndim(row) == 1 for row in rows):
        vectors = [as_vector(row, noun)[~np.ma.getmaskarray(row)] for row in rows]
        values, sizes = np.concatenate([[], *vectors]), np.array([*map(len, vectors)])
    else:
        raise ValueError(f"{noun} must be two-dimensional, or a sequence of arrays.")
    if not sizes.size:
        raise ValueError(f"There are 0 rows of {noun}.")
    _require_finite(values, noun)
    return values, sizes, index


def _evaluate_prior(
    prior: Any, values: Array, sizes: kinds.Positions, index: Any
) -> Array:
    """Return the density of the sampling prior at each of the concatenated samples."""
    prior, noun = getattr(prior, "pdf", 1.0 if prior is None else prior), "priors"
    if callable(prior) or np.isscalar(prior):
        densities = prior(values.copy()) if callable(prior) else prior
        return np.broadcast_to(as_floats(densities, noun), values.shape)
    densities, prior_sizes, prior_index = _read_ragged(prior, "prior densities")
    if not (index is None or prior_index is None or index.equals(prior_index)):
        raise ValueError("prior_density must have the labels of samples, in order.")
    if not np.array_equal(prior_sizes, sizes):
        raise ValueError(
            f"prior_density must have one entry for each sample. It has "
            f"{densities.size} in {prior_sizes.size} rows, for {values.size} samples "
            f"in {sizes.size} rows."
        )
    return densities
