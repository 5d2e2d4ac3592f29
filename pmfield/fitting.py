"""`fit`, the entry point for the density of one column."""

import datetime
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pmfield.data.dependence import has_only_consecutive_repeats, is_autocorrelated
from pmfield.data.effective_size import compute_autocorrelation_time, split_chains
from pmfield.data.latent_rows import read_latent_rows
from pmfield.data.likelihood_rows import build_observations
from pmfield.data.likelihoods import Likelihoods
from pmfield.data.observations import TieModel
from pmfield.data.reading import Intervals
from pmfield.data.selection import Selection
from pmfield.data.support import Bounds, Duration
from pmfield.data.table import ObservationTable, read_table
from pmfield.data.ties.analysis import TIE_OPTIONS
from pmfield.results.dated import DatedFit, decode_times
from pmfield.results.fit import Fit
from pmfield.univariate.assembly import build_contents
from pmfield.univariate.catalogue import Settings
from pmfield.univariate.families.reference import LogReference, as_log_reference
from pmfield.univariate.injections import read_selection
from pmfield.univariate.latent import build_latent_observations, choose_null
from pmfield.univariate.weighting import estimate_design_effects
from pmfield.validation import as_order, as_scale

WARPS = ("asinh", "log", "logit")
MIN_RESOLUTION = 0.25
MAX_RESOLUTION = 8.0

type Times = (
    NDArray[np.datetime64]
    | NDArray[np.timedelta64]
    | Sequence[datetime.date | datetime.timedelta]
)
type Limit = ArrayLike | datetime.date | datetime.timedelta | None


class FitOptions(TypedDict, total=False):
    """The keyword arguments of `fit`, for its overloads."""

    data: Any
    periodic: bool
    counts: ArrayLike | None
    weights: ArrayLike | None
    truncation: tuple[Limit, Limit] | None
    noise: Any
    selection: Selection | Callable[[Any], ArrayLike] | None
    null: float | str | None
    events: ArrayLike | None
    missing: str
    ties: str
    dependent: bool
    finest: float | Duration | None
    reference: Any
    order: int | None
    ell: float | Duration | None
    warp: str | None
    resolution: float


@overload
def fit(  # type: ignore[overload-overlap]
    x: Times, bounds: Bounds = None, **options: Unpack[FitOptions]
) -> DatedFit: ...
@overload
def fit(
    x: ArrayLike | Intervals | Likelihoods,
    bounds: Bounds = None,
    **options: Unpack[FitOptions],
) -> Fit: ...
def fit(
    x: ArrayLike | Times | Intervals | Likelihoods,
    bounds: Bounds = None,
    *,
    data: Any = None,
    periodic: bool = False,
    counts: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    truncation: tuple[Limit, Limit] | None = None,
    noise: Any = None,
    selection: Selection | Callable[[Any], ArrayLike] | None = None,
    null: float | str | None = "auto",
    events: ArrayLike | None = None,
    missing: str = "raise",
    ties: str = "auto",
    dependent: bool = False,
    finest: float | Duration | None = None,
    reference: Any = None,
    order: int | None = None,
    ell: float | Duration | None = None,
    warp: str | None = "auto",
    resolution: float = 1.0,
) -> Fit | DatedFit:
    """Estimate the density of `x`, by averaging field models by their evidence.

    Columns with an index are matched by label. A masked entry in any column leaves its
    row out. Rounding, heaping and point masses are detected.

    Parameters
    ----------
    x : array_like, Intervals, Likelihoods or str
        Numbers, dates or durations in any 1-D container, a Dask array included. A
        pandas period or interval stands for its whole span. For `Likelihoods`, the
        result is the density of their latent values.
    bounds : (lower, upper), optional
        The support. None is an unbounded side.
    data : table, optional
        A data frame of any library, or a dict. Every argument with one entry per row
        may then be the name of one of its columns.
    periodic : bool, default False
        Join the bounds into a circle, and wrap the values onto it.
    counts : array_like or str, optional
        How many times each row was observed.
    weights : array_like or str, optional
        The relative weight of each row, on any scale.
    truncation : (lower, upper), optional
        The limits within which a row had to lie in order to be observed. Each is None,
        one value, or one value per row.
    noise : float, array_like, str or frozen SciPy distribution, optional
        The standard deviation of a Gaussian measurement error, or the distribution of
        any error. The result is the density of the values without that error.
    selection : callable or Selection, optional
        P(detected | latent value), for `Likelihoods` or values with `noise`. The result
        is the population before detection. See `Fit.estimate_total`.
    null : float, "auto" or None, default "auto"
        A latent value that may hold a point mass, such as no effect. "auto" is 0 for
        20 or more rows with normal errors, and otherwise None.
    events : array_like or str, optional
        For survival times: true where the event was observed, and false where the row
        was censored at that time.
    missing : {"raise", "omit"}, default "raise"
        "omit" leaves out the rows with a missing entry, and notes their number.
    ties : {"auto", "rounding", "duplicates", "atoms", "discrete"}, default "auto"
        What repeated values mean. By default the evidence decides. "rounding" makes
        each value the interval that rounds to it, "duplicates" takes repeats as no new
        information, "atoms" makes each repeated value a point mass, and "discrete" puts
        all the mass on the values that can be recorded.
    dependent : bool, default False
        Whether `x` is an autocorrelated series, or an array of the shape (chains,
        draws). Dimensions or index levels named "chain" and "draw" imply it.
    finest : float or duration, optional
        The width of the narrowest feature to show, in the units of `x`.
    reference : callable or object with `pdf`, optional
        A density that the field modifies. See `Fit.log_departure`.
    order : {1, 2, 3}, optional
        Fix the order of the penalised derivative.
    ell : float or duration, optional
        Fix the smoothness scale, in the units of `x`. It implies `warp=None`.
    warp : {"auto", "asinh", "log", "logit"} or None, default "auto"
        Fix the transform of the axis. None is the paper's model, with the priors of
        `FieldPrior` and `SmoothnessScale`.
    resolution : float, default 1
        A factor on the number of knots, for checking that it does not matter.

    Returns
    -------
    Fit or DatedFit
        The density with its posterior: a `DatedFit` for dates and durations. Its `size`
        is the effective sample size.

    Examples
    --------
    >>> x = np.random.default_rng(0).exponential(size=1000)
    >>> fit = pmf.fit(x, (0, None))
    >>> print(f"{fit.median():.1f}")
    0.7

    Survival times, from the columns of a table:

    >>> table = pd.DataFrame({"time": np.minimum(x, 2), "died": x < 2})
    >>> fit = pmf.fit("time", (0, None), events="died", data=table)
    >>> print(f"{fit.sf(1):.1f}")
    0.4
    """
    table = read_table(
        [x],
        bounds,
        data=data,
        periodic=periodic,
        counts=counts,
        weights=weights,
        noise=noise,
        truncation=truncation,
        events=events,
        missing=missing,
        dependent=dependent,
    )
    (response,) = table.responses
    length_encoding = response.time_encoding.difference_encoding
    if ell is not None:
        ell = as_scale(length_encoding.encode(ell, "ell"), "ell")
    if finest is not None:
        finest = as_scale(length_encoding.encode(finest, "finest"), "finest")
    if not (warp is None or (isinstance(warp, str) and warp in ("auto", *WARPS))):
        raise ValueError(f'warp must be "auto", None or one of {WARPS}, not {warp!r}.')
    has_ell_or_reference = ell is not None or reference is not None
    if warp in WARPS and (periodic or has_ell_or_reference):
        raise ValueError(f'warp="{warp}" cannot go with periodic, ell or reference.')
    if finest is not None and (warp != "auto" or has_ell_or_reference):
        raise ValueError("finest cannot go with warp, ell or reference.")
    if not (isinstance(ties, str) and ties in TIE_OPTIONS):
        raise ValueError(f"ties must be one of {TIE_OPTIONS}, not {ties!r}.")
    settings = Settings(
        order=None if order is None else as_order(order),
        ell=ell,
        warp=warp if ell is None else None,
        resolution=_as_resolution(resolution),
        has_reference=reference is not None,
        ties=ties,
        finest=finest,
    )
    log_reference = None
    if reference is not None:
        log_reference = as_log_reference(reference, response.support)
    selection = read_selection(selection, response.support)
    if response.time_encoding.is_temporal:
        if selection or null not in ("auto", None):
            raise ValueError("selection and null need numbers, not dates or durations.")
        null = None
    result = fit_table(table, settings, log_reference, selection=selection, null=null)
    return decode_times(result, response.time_encoding)


def _as_resolution(value: float) -> float:
    resolution = as_scale(value, "resolution")
    if not MIN_RESOLUTION <= resolution <= MAX_RESOLUTION:
        raise ValueError(
            f"resolution must be from {MIN_RESOLUTION} to {MAX_RESOLUTION}, "
            f"not {resolution:g}."
        )
    return resolution


def fit_table(
    table: ObservationTable,
    settings: Settings,
    log_reference: LogReference | None = None,
    autocorrelation_time: float | None = None,
    selection: Selection | None = None,
    null: float | str | None = None,
) -> Fit:
    """Fit the single response of `table`. Dates and durations stay in days.

    `autocorrelation_time` replaces the estimate from the chains of the response.
    """
    (response,) = table.responses
    values = response.representative_values
    ties = settings.ties
    if table.chain_count:
        chains = split_chains(table, values)
        autocorrelation_time = autocorrelation_time or compute_autocorrelation_time(
            chains
        )
        if ties == "auto" and has_only_consecutive_repeats(chains):
            ties = "duplicates"
    design_effects = estimate_design_effects(table)
    latent, step = read_latent_rows(table)
    if latent:
        has_default = settings.uses_default_models and design_effects is None
        null = choose_null(null, latent, response.support, has_default)
        latent = latent._replace(selection=selection, null=null)
        observations, latent = build_latent_observations(latent, response.support)
        tie_model = TieModel(step=step)
    elif selection or not (null is None or null == "auto"):
        raise ValueError(
            "selection and null need Likelihoods, or values that all have noise and no "
            "intervals, truncation, periodic or rounding coarser than that noise."
        )
    else:
        observations, tie_model = build_observations(table, ties)
    if autocorrelation_time and autocorrelation_time > tie_model.design_effect:
        tie_model = tie_model._replace(design_effect=autocorrelation_time)
    contents = build_contents(
        observations,
        tie_model,
        response.support,
        settings,
        log_reference,
        response.time_encoding,
        design_effects,
        latent,
    )
    notes = [*contents.notes, *table.notes]
    if not table.chain_count and is_autocorrelated(values, table.is_used):
        notes.append("Neighbouring rows are alike. For a series, pass dependent=True.")
    return Fit(contents._replace(notes=tuple(notes), name=response.name))
