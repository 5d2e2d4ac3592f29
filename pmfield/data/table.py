"""The one reader, which turns the arguments of any entry point into a table of rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from pmfield.data import arguments
from pmfield.data.arguments import (
    COUNTS,
    EVENTS,
    LIMITS,
    NOISE,
    UPPER_ENDS,
    VALUES,
    WEIGHTS,
)
from pmfield.data.containers import compute_columns, get_column_name
from pmfield.data.dependence import concatenate_chains, detect_chains
from pmfield.data.likelihoods import (
    Likelihoods,
    build_noise_likelihoods,
    get_row_labels,
    restrict_support,
)
from pmfield.data.reading import Intervals, read_data
from pmfield.data.row_checks import Flags, check_rows
from pmfield.data.support import Support, as_support
from pmfield.data.time_encoding import NUMERIC_ENCODING, TimeEncoding
from pmfield.kernels.compile import Array
from pmfield.validation import (
    as_column,
    as_floats,
    as_vector,
    is_dask_collection,
    require_finite,
    require_row_limit,
)

if TYPE_CHECKING:
    import pandas as pd

_LATENT_CONFLICT = (
    "Likelihoods, or a distribution as noise, cannot go with a second response, "
    "Intervals, periodic, events, truncation or further noise. For values that are "
    "not always detected, pass selection."
)


@dataclass(frozen=True, eq=False)
class Response:
    """One modelled column. Dates and durations are in days.

    Exact values are the caller's own array, of any numeric dtype, wherever that is
    possible. They are not yet wrapped onto a periodic support.
    """

    name: str
    lower: NDArray[Any]
    upper: Array | None  # None if all the values are exact.
    support: Support
    time_encoding: TimeEncoding = NUMERIC_ENCODING

    @property
    def representative_values(self) -> NDArray[Any]:
        """The exact values, or a finite end of each interval that has one."""
        if self.upper is None:
            return self.lower
        return np.where(np.isfinite(self.lower), self.lower, self.upper)


@dataclass(frozen=True, eq=False)
class ObservationTable:
    """Checked observations. Every array has one entry per input row, in one order.

    Rows that are masked, omitted, or of zero count or weight are not `is_used`. Their
    counts and weights are 0, and their other entries are unchecked.

    A single exact response with no other column may be a Dask array. Its values are
    checked by `tally`, in the pass that groups them.
    """

    responses: tuple[Response, ...]
    counts: Array | None = None
    weights: Array | None = None  # Relative, with a maximum of 1.
    noise: Array | None = None
    truncation: tuple[Array, Array] | None = None
    covariates: dict[str, pd.Series] = field(default_factory=dict)
    is_used: Flags | None = None  # None if every row is used.
    chain_count: int = 0  # The number of Markov chains, or 0 for independent rows.
    omitted_count: int = 0  # The number of rows left out for a missing entry.
    # The permutation of the rows that concatenates the chains, if one is needed.
    chain_order: NDArray[np.intp] | None = None
    # If the values are latent. The response then holds their raw estimates, which may
    # lie outside its support.
    likelihoods: Likelihoods | None = None
    index: Any = None  # The rows' labels, if the response has any.

    @property
    def row_count(self) -> int:
        return len(self.responses[0].lower)

    @property
    def used_count(self) -> int:
        return self.row_count if self.is_used is None else int(self.is_used.sum())

    @property
    def has_only_values(self) -> bool:
        """Whether rows are exact values, with no counts, weights, noise or limits."""
        options = self.counts, self.weights, self.noise, self.truncation
        uppers = (response.upper for response in self.responses)
        return all(x is None for x in (*options, self.likelihoods, *uppers))

    @property
    def notes(self) -> tuple[str, ...]:
        return describe_omitted_rows(self.omitted_count)

    def select_used[Column: Any](self, column: Column) -> Column:
        """Return the entries of `column` that belong to used rows."""
        return column if self.is_used is None else column[self.is_used]

    def select_response(self, index: int) -> Self:
        """Return the table with only one of its responses."""
        return replace(self, responses=(self.responses[index],))


def describe_omitted_rows(count: int) -> tuple[str, ...]:
    if count == 1:
        return ("1 row with a missing value was left out.",)
    return (f"{count} rows with missing values were left out.",) if count else ()


def read_table(
    responses: Sequence[Any] | Mapping[str, Any],
    bounds: Any = None,
    *,
    data: Any = None,
    covariates: Mapping[str, Any] | None = None,
    periodic: Any = False,
    counts: Any = None,
    weights: Any = None,
    noise: Any = None,
    truncation: Any = None,
    events: Any = None,
    missing: str = "raise",
    dependent: bool = False,
) -> ObservationTable:
    """Read columns in any container into one checked table.

    Parameters
    ----------
    responses
        The modelled columns, as a list or by name. Only a single response may be
        `Intervals` or `Likelihoods`, or have `noise`, `truncation` or `events`.
    bounds, periodic
        As in `fit` for a single response, and as in `fit_joint` for several.
    covariates
        Columns that keep their dtypes, by name. Their missing values are not refused.
    data, counts, weights, noise, truncation, events, missing, dependent
        As in `fit`.
    """
    if not (isinstance(missing, str) and missing in ("raise", "omit")):
        raise ValueError(f'missing must be "raise" or "omit", not {missing!r}.')
    if not isinstance(responses, Mapping):
        responses = {_get_response_name(response): response for response in responses}
    has_likelihoods = any(isinstance(r, Likelihoods) for r in responses.values())
    if has_likelihoods or hasattr(noise, "ppf"):
        exclusive = [truncation, events, noise if has_likelihoods else None]
        if len(responses) > 1 or periodic or any(x is not None for x in exclusive):
            raise ValueError(_LATENT_CONFLICT)
        return _read_latent_table(
            responses,
            bounds,
            noise,
            data=data,
            covariates=covariates,
            counts=counts,
            weights=weights,
            missing=missing,
            dependent=dependent,
        )
    options = {COUNTS: counts, WEIGHTS: weights, NOISE: noise, EVENTS: events}
    options = {noun: value for noun, value in options.items() if value is not None}
    names = list(responses)
    has_options = options or covariates or dependent or truncation is not None
    if len(names) == 1 and not has_options and data is None and missing == "raise":
        values = responses[names[0]]
        if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind == "f":
            # The steps below would add 1% to the time of a small fit.
            support = as_support(bounds, periodic)
            return ObservationTable((Response(names[0], values, None, support),))

    nouns = [VALUES] if len(names) == 1 else list(map(_describe_column, names))
    covariates = covariates or {}
    columns = (
        dict(zip(nouns, responses.values(), strict=True))
        | options
        | {_describe_column(name): value for name, value in covariates.items()}
    )
    columns = arguments.split_pairs(columns, truncation)
    columns = arguments.load_arguments(columns, read_data(data))

    chains = detect_chains(arguments.get_response_column(columns), bool(dependent))
    if chains.chain_count:
        columns = compute_columns(columns)
        columns = {noun: concatenate_chains(c) for noun, c in columns.items()}
    covariates = {name: columns.pop(_describe_column(name)) for name in covariates}
    arguments.split_ranges(columns)

    index = None if chains.chain_count else get_row_labels(columns[nouns[0]])
    pairs = _split_bounds(bounds, names)
    periodic_flags = _as_periodic_flags(periodic, len(names))
    unchecked = {}
    for name, noun, pair, is_periodic in zip(
        names, nouns, pairs, periodic_flags, strict=True
    ):
        encoding = arguments.encode_times(columns, noun, is_periodic)
        support = as_support(encoding.encode_pair(pair, "bounds"), is_periodic)
        unchecked[noun] = Response(name, columns[noun], None, support, encoding)
    table = _build_table(unchecked, columns, covariates, missing)
    if not chains.chain_count:
        return replace(table, index=index)
    return replace(table, chain_count=chains.chain_count, chain_order=chains.order)


def _read_latent_table(
    responses: Mapping[str, Any], bounds: Any, noise: Any, **options: Any
) -> ObservationTable:
    """Read `Likelihoods`, or values whose `noise` is a frozen distribution."""
    ((name, rows),) = responses.items()
    values = rows
    if noise is None:
        values = rows.estimate_values()[0]
        if rows.index is not None:  # The other columns are matched to these labels.
            import pandas as pd

            values = pd.Series(values, rows.index)
    table = read_table({name: values}, **options)
    (response,) = table.responses
    if response.upper is not None:
        raise ValueError(_LATENT_CONFLICT)
    if noise is not None:
        recorded = as_vector(response.lower, VALUES)
        require_finite(table.select_used(recorded), VALUES)
        rows = replace(build_noise_likelihoods(recorded, noise), index=table.index)
    support = as_support(response.time_encoding.encode_pair(bounds, "bounds"), False)
    used_rows = rows if table.is_used is None else rows.select(table.is_used)
    response = replace(
        response,
        lower=rows.estimate_values()[0],
        support=restrict_support(used_rows, support),
    )
    return replace(table, responses=(response,), likelihoods=rows)


def _build_table(
    responses: dict[str, Response],
    columns: dict[str, Any],
    covariates: Mapping[str, Any],
    missing: str,
) -> ObservationTable:
    """Fill `responses` from the numeric `columns`, and check the used rows."""
    # Exact values keep their dtype, so that a large array is not copied.
    exact_nouns = () if UPPER_ENDS in columns else responses
    vectors = {
        noun: as_column(column, noun)
        for noun, column in columns.items()
        if noun in exact_nouns or np.ndim(column)
    }
    if is_dask_collection(values := vectors.get(VALUES)):
        omitted_count = 0
        if missing == "omit":
            values, omitted_count = arguments.omit_lazily(values)
        response = replace(responses[VALUES], lower=values)  # type: ignore[arg-type]
        return ObservationTable((response,), omitted_count=omitted_count)

    vectors |= {_describe_column(k): _as_vector(c, k) for k, c in covariates.items()}
    row_count = arguments.count_rows(vectors)
    if len(columns) + len(covariates) > len(responses):
        require_row_limit(row_count, "Merge equal rows, and pass counts.")
    is_used, omitted_count = arguments.find_complete_rows(vectors, missing)
    arrays = {
        noun: np.ma.getdata(vectors[noun])
        if noun in exact_nouns
        else np.broadcast_to(as_floats(vectors.get(noun, column), noun), row_count)
        for noun, column in columns.items()
    }
    amounts, is_used = arguments.read_amounts(arrays, is_used)
    upper = arrays.get(UPPER_ENDS)
    if EVENTS in arrays:
        upper = arguments.read_events(arrays[EVENTS], arrays[VALUES], is_used)
    noise = arrays.get(NOISE)
    truncation = (arrays[LIMITS[0]], arrays[LIMITS[1]]) if LIMITS[0] in arrays else None
    if len(columns) + len(covariates) > 1:  # `tally` checks a lone column.
        for noun, response in responses.items():
            check_rows(
                noun,
                arrays[noun],
                upper,
                response.support,
                is_used=is_used,
                noise=noise,
                truncation=truncation,
            )
    return ObservationTable(
        tuple(replace(r, lower=arrays[k], upper=upper) for k, r in responses.items()),
        counts=amounts.get(COUNTS),
        weights=amounts.get(WEIGHTS),
        noise=noise,
        truncation=truncation,
        covariates={k: _as_series(vectors[_describe_column(k)]) for k in covariates},
        is_used=is_used,
        omitted_count=omitted_count,
    )


def _describe_column(name: str) -> str:
    return f"values of {name!r}"


def _get_response_name(response: Any) -> str:
    if isinstance(response, Intervals):
        ends = response.lower, response.upper
        return next(filter(None, map(get_column_name, ends)), "")
    return "" if isinstance(response, Likelihoods) else get_column_name(response)


def _as_vector(covariate: Any, name: str) -> Any:
    """Return a covariate as a 1-D object of NumPy or pandas, with its own dtype."""
    if np.ndim(covariate) != 1:
        raise ValueError(
            f"{name} must be one-dimensional, not of shape {np.shape(covariate)}."
        )
    if hasattr(covariate, "to_flat_index"):  # A MultiIndex becomes tuples.
        return covariate.to_flat_index()
    return covariate.to_numpy() if hasattr(covariate, "coords") else covariate


def _as_series(vector: Any) -> pd.Series:
    import pandas as pd

    if np.ma.isMaskedArray(vector):
        vector = vector.data  # pandas would turn masked integers into floats.
    dtype = object if vector.dtype == object else None
    return pd.Series(vector, dtype=dtype).reset_index(drop=True)


def key_by_column(
    options: Mapping[Any, Any], names: Sequence[str], parameter: str
) -> dict[str, Any]:
    """Return `options` with strings as keys. Raise if a key is not among `names`."""
    keyed = {str(key): value for key, value in options.items()}
    if unknown := [key for key in keyed if key not in names]:
        raise ValueError(
            f"{parameter} names {unknown}, but the columns are {list(names)}."
        )
    return keyed


def _split_bounds(bounds: Any, names: Sequence[str]) -> Sequence[Any]:
    """Return the (lower, upper) or None of each response."""
    if bounds is None or len(names) == 1:
        return [bounds] * len(names)
    if isinstance(bounds, Mapping):
        return list(map(key_by_column(bounds, names, "bounds").get, names))
    has_one_per_axis = hasattr(bounds, "__len__") and len(bounds) == len(names)
    if not (has_one_per_axis and all(b is None or np.iterable(b) for b in bounds)):
        raise ValueError(
            f"bounds must be a (lower, upper) or None for each axis, not {bounds}."
        )
    return bounds


def _as_periodic_flags(periodic: Any, response_count: int) -> list[bool]:
    if response_count == 1:
        return [bool(periodic)]
    flags = np.asarray(periodic)
    if flags.dtype.kind not in "bi" or flags.shape not in ((), (response_count,)):
        raise ValueError(
            f"periodic must be True or False, or a pair, not {periodic!r}."
        )
    return np.broadcast_to(flags, response_count).astype(bool).tolist()
