"""Fits and answers that take and return dates or durations."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pmfield.core.atoms import Atoms
from pmfield.core.estimate import Estimate
from pmfield.data.time_encoding import (
    DAYS_PER_UNIT,
    DURATION_ENCODING,
    NUMERIC_ENCODING,
    TimeEncoding,
    choose_time_unit,
    detect_time_encoding,
)
from pmfield.io import storage
from pmfield.io.data_records import TIME_ENCODING
from pmfield.results.base import Result
from pmfield.results.fit import Fit, restore_fit
from pmfield.results.modes import Modes
from pmfield.validation import RandomState

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes

# Dates with a time zone are pandas objects, and any other times are NumPy's.
type Times = np.datetime64 | np.timedelta64 | pd.Timestamp | pd.Index | NDArray[Any]

# The parameters of each method of `Fit`, up to the last that takes a time.
_PARAMETERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("pdf", "logpdf", "cdf", "logcdf", "sf", "logsf"), ("x",)),
    **dict.fromkeys(("band", "hazard"), ("x",)),
    **dict.fromkeys(("probability", "mass_between"), ("lower", "upper")),
    "pmf": ("k",),
    "log_score": ("x", "atom_width"),
    "slope": ("x", "width"),
    "survival": ("x", "given"),
    "quantile": ("q", "given"),
}
_PARAMETER_ENCODINGS = {
    "q": NUMERIC_ENCODING,
    "width": DURATION_ENCODING,
    "atom_width": DURATION_ENCODING,
}
_LOCATION_ANSWERS = {
    "ppf",
    "isf",
    "rvs",
    "mean",
    "median",
    "interval",
    "support",
    "hdi",
}
_LOCATION_ANSWERS |= {"quantile", "identified", "modes", "smooth"}
_DIFFERENCE_ANSWERS = {"std", "sd", "step"}


def decode_times(result: Any, time_encoding: TimeEncoding) -> Any:
    """Convert a fit, an answer or a tuple of them from days to dates or durations."""
    if not time_encoding.is_temporal or result is None:
        return result
    match result:
        case tuple():
            return tuple(decode_times(item, time_encoding) for item in result)
        case Fit():
            return DatedFit(result, time_encoding)
        case Estimate():
            return DatedEstimate(result, time_encoding)
        case Modes():
            return DatedModes(result, time_encoding)
    return time_encoding.decode(result)


def get_answer_encoding(name: object, time_encoding: TimeEncoding) -> TimeEncoding:
    """Return the encoding of the answer with this name. Any other is a plain number."""
    if isinstance(name, str) and name in _LOCATION_ANSWERS:
        return time_encoding
    if isinstance(name, str) and name in _DIFFERENCE_ANSWERS:
        return time_encoding.difference_encoding
    return NUMERIC_ENCODING


@dataclass(frozen=True, eq=False, repr=False)
class DatedFit(Result):
    """A fit of dates or durations, with all the methods of `Fit`.

    Its arguments and answers are times, and its densities and hazards are per day. The
    draws, `var`, `moment`, `stats`, `to_datatree` and your own functions work in
    numbers of days. A date without a time zone is read in the zone of the data.

    Parameters
    ----------
    days
        The same fit in numbers of days. Dates count from 1970, unless they need
        nanoseconds.
    time_encoding
        The conversion between times and days.

    Examples
    --------
    >>> offsets = np.random.default_rng(0).poisson(9, 500)
    >>> fit = pmf.fit(np.datetime64("2024-03-01") + offsets)
    >>> print(fit.median(), fit.cdf("2024-03-10").round(1))
    2024-03-10T00:00:00.000000 0.6
    """

    _record_kind = "dated fit"

    days: Fit
    time_encoding: TimeEncoding

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("days", "time_encoding"):
            raise AttributeError(name)
        member = getattr(self.days, name)
        answer_encoding = get_answer_encoding(name, self.time_encoding)
        if not callable(member):
            return decode_times(member, answer_encoding)

        @wraps(member)
        def call_in_days(*args: Any, **options: Any) -> Any:
            names = _PARAMETERS.get(name, ())
            args = (*map(self._encode, names, args, strict=False), *args[len(names) :])
            options |= {k: self._encode(k, options[k]) for k in names if k in options}
            answer = member(*args, **options)
            if isinstance(answer, Estimate) and name != "quantile":
                answer = self._decode_index(answer)
            return decode_times(answer, answer_encoding)

        return call_in_days

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(k for k in dir(self.days) if k[0] != "_")]

    def __repr__(self) -> str:
        return self.describe()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Read a pickle of format 2, which holds the attributes and no record."""
        time_encoding = _decode_format_2_encoding(*state["calendar"][:2])
        vars(self).update(days=state["days"], time_encoding=time_encoding)

    def describe(self, write: Callable[[Times], str] | None = None) -> str:
        """Return the text that `print` shows.

        Parameters
        ----------
        write
            A function that formats one date or duration.

        Returns
        -------
        str
        """
        if write is None:
            return self.days.describe(self._format_time)
        return self.days.describe(lambda days: write(self.time_encoding.decode(days)))

    @property
    def size(self) -> float:
        return self.days.size

    @property
    def log_evidence(self) -> float:
        return self.days.log_evidence

    @property
    def weights(self) -> dict[str, float]:
        return self.days.weights

    @property
    def notes(self) -> list[str]:
        return self.days._format_notes(self._format_time)

    @property
    def atoms(self) -> Atoms:
        """The point masses, with times as their `values`."""
        atoms = self.days.atoms
        return atoms._replace(values=self.time_encoding.decode(atoms.values))

    def summarize_rows(self, prob: float = 0.9, above: Any = None) -> pd.DataFrame:
        """Tabulate the posterior of each row's true time, as `Fit.summarize_rows` does.

        Parameters
        ----------
        prob
            The probability of the equal-tailed intervals.
        above
            A time, which adds the column "probability_above".

        Returns
        -------
        DataFrame
        """
        above = None if above is None else self._encode("above", above)
        table = self.days.summarize_rows(prob, above)
        for name in ("mean", "lower", "upper", "estimate"):
            table[name] = self.time_encoding.decode(table[name].to_numpy())
        for name in ("sd", "standard_error"):
            table[name] = DURATION_ENCODING.decode(table[name].to_numpy())
        return table

    def moments(self) -> dict[str, Estimate | DatedEstimate]:
        """Estimate the moments, as `Fit.moments` does.

        Returns
        -------
        dict of str to Estimate or DatedEstimate
            The "mean" is a time and the "sd" a duration.
        """
        return {
            name: decode_times(estimate, get_answer_encoding(name, self.time_encoding))
            for name, estimate in self.days.moments().items()
        }

    def expect(
        self,
        func: Callable[[Any], ArrayLike] | None = None,
        lb: Times | str | None = None,
        ub: Times | str | None = None,
        conditional: bool = False,
    ) -> float | Times:
        """Return an expected value, as `Density.expect` does.

        Parameters
        ----------
        func
            A function of the number of days. By default, the time itself.
        lb, ub
            The first and the last time to integrate over.
        conditional
            Whether to divide by the probability of that range.

        Returns
        -------
        float or time
            A time if `func` is None, unless that would depend on the dates' origin.
        """
        limits = self._encode("lb", lb), self._encode("ub", ub)
        days = self.days.expect(func, *limits, conditional)
        is_mean = conditional or (lb is None and ub is None)
        if func is None and (is_mean or self.time_encoding.kind == "duration"):
            return self.time_encoding.decode(days)
        return days

    def to_datatree(
        self, draws: int = 500, random_state: RandomState = 0
    ) -> xr.DataTree:
        """Export posterior draws, as `Fit.to_datatree` does.

        Parameters
        ----------
        draws
            The length of each of the four chains.
        random_state
            A seed or a NumPy generator.

        Returns
        -------
        xarray.DataTree
            Its coordinate "x" holds local times, and its summaries are in days.
        """
        tree = self.days.to_datatree(draws, random_state)
        posterior = tree["posterior"].to_dataset()
        times = self.time_encoding.to_local_time(posterior["x"].to_numpy())
        tree["posterior"] = posterior.assign_coords(x=times)
        return tree

    def plot(
        self,
        ax: Axes | None = None,
        *,
        xlim: tuple[Times | str, Times | str] | None = None,
        **options: Any,
    ) -> Axes:
        """Draw the fit on an axis of dates or durations.

        Parameters
        ----------
        ax
            The axes. By default, the current ones.
        xlim
            The first and the last time to draw.
        **options
            `kind`, `prob`, `data`, `log` and line properties, as in `Fit.plot`.

        Returns
        -------
        matplotlib.axes.Axes
        """
        limits = None if xlim is None else tuple(self._encode("xlim", e) for e in xlim)
        return self.days.plot(
            ax, xlim=limits, time_encoding=self.time_encoding, **options
        )

    def _decode_index(self, estimate: Estimate) -> Estimate:
        """Convert the labels of an estimate from days to times."""
        if estimate.index is None:
            return estimate
        labels = estimate.index.to_frame(index=False)
        labels = labels.apply(lambda days: self.time_encoding.decode(days.to_numpy()))
        return replace(estimate, index=labels.set_index(list(labels)).index)

    def _to_record(self, include_rows: bool = True) -> storage.Record:
        return {
            "fit": self.days._to_record(include_rows),
            "calendar": TIME_ENCODING.encode(self.time_encoding),
        }

    def _encode(self, parameter: str, value: Any) -> Any:
        encoding = _PARAMETER_ENCODINGS.get(parameter, self.time_encoding)
        return encoding.encode(value, parameter)

    def _format_time(self, days: float) -> str:
        spread = float(np.ptp(self.days._unrounded.ppf([0.05, 0.95])))
        return self.time_encoding.format_value(days, spread)


@dataclass(frozen=True, eq=False, repr=False)
class DatedEstimate(np.lib.mixins.NDArrayOperatorsMixin):
    """An `Estimate` of a date or a duration.

    It supports the arithmetic of dates and durations, draw by draw. Its format is that
    of `strftime` or, for a duration, that of a number.

    Parameters
    ----------
    days
        The same estimate in numbers of days.
    time_encoding
        The conversion between times and days.

    Examples
    --------
    >>> start = np.datetime64("2024-03-01")
    >>> fit = pmf.fit(start + np.random.default_rng(0).poisson(9, 2000))
    >>> print(f"{fit.quantile(0.5) - start:.0f}")
    9 days (90%: 9 days to 9 days)
    """

    days: Estimate
    time_encoding: TimeEncoding
    __pandas_priority__ = 5000  # Arithmetic with a Series returns a DatedEstimate.

    def __setstate__(self, state: dict[str, Any]) -> None:
        _set_dated_state(self, state)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any
    ) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        days, encodings = zip(*map(self._encode_operand, inputs), strict=True)
        # NumPy decides the type of the result, and rejects meaningless operations.
        examples = {"date": np.datetime64(1, "s"), "duration": np.timedelta64(1, "s")}
        kind = ufunc(*(examples.get(e.kind, 1.0) for e in encodings)).dtype.kind
        dates = next((e for e in encodings if e.kind == "date"), NUMERIC_ENCODING)
        encoding = {"M": dates, "m": DURATION_ENCODING}.get(kind, NUMERIC_ENCODING)
        return decode_times(ufunc(*days), encoding)

    def _encode_operand(self, value: Any) -> tuple[Any, TimeEncoding]:
        encoding = self.time_encoding
        if isinstance(value, DatedEstimate):
            shift = value.time_encoding.offset - encoding.offset
            if shift and value.time_encoding.kind == encoding.kind:
                return value.days + shift, encoding
            return value.days, value.time_encoding
        if isinstance(value, Estimate):
            return value, NUMERIC_ENCODING
        if not isinstance(value, str):
            detected = detect_time_encoding(value)
            encoding = encoding if detected.kind == encoding.kind else detected
        return encoding.encode(value, "the other operand"), encoding

    def __bool__(self) -> bool:
        return bool(self.days)

    def __repr__(self) -> str:
        return format(self)

    def __format__(self, spec: str) -> str:
        days, encoding = self.days, self.time_encoding
        if encoding.kind == "duration":
            unit = choose_time_unit(float(np.max(np.abs(days.mean) + days.sd)))
            length, spec = DAYS_PER_UNIT[unit], spec or ".4g"
            return days.describe(lambda value: f"{value / length:{spec}} {unit}s")
        if not spec:
            spread = 10 * np.max(days.sd)
            return days.describe(lambda value: encoding.format_value(value, spread))
        import pandas as pd

        return days.describe(lambda v: format(pd.Timestamp(encoding.decode(v)), spec))

    @property
    def mean(self) -> Times:
        """The posterior mean."""
        return self.time_encoding.decode(self.days.mean)

    @property
    def median(self) -> Times:
        """The posterior median."""
        return self.time_encoding.decode(self.days.median)

    @property
    def sd(self) -> Times:
        """The posterior standard deviation, as a duration."""
        return DURATION_ENCODING.decode(self.days.sd)

    @property
    def draws(self) -> Times:
        """The draws, along the first axis."""
        return self.time_encoding.decode(self.days.draws)

    @property
    def extrapolated(self) -> bool:
        """Whether the answer rests on a range that the data do not show."""
        return self.days.extrapolated

    def interval(self, prob: float = 0.9) -> tuple[Times, Times]:
        """Return the central credible interval.

        Parameters
        ----------
        prob
            Its probability.

        Returns
        -------
        lower, upper : time
        """
        return decode_times(self.days.interval(prob), self.time_encoding)

    @property
    def index(self) -> pd.Index | None:
        """The label of each element."""
        return self.days.index

    def to_frame(self, prob: float = 0.9) -> pd.DataFrame:
        """Tabulate the posterior, as `Estimate.to_frame` does.

        Parameters
        ----------
        prob
            The probability of the central credible interval.

        Returns
        -------
        pandas.DataFrame
            Its "sd" holds durations, and its other columns hold times.
        """
        frame = self.days.to_frame(prob)
        for name in frame:
            encoding = DURATION_ENCODING if name == "sd" else self.time_encoding
            frame[name] = encoding.decode(frame[name].to_numpy())
        return frame


@dataclass(frozen=True, eq=False, repr=False)
class DatedModes:
    """`Modes` whose positions are dates or durations.

    Parameters
    ----------
    days
        The same modes in numbers of days.
    time_encoding
        The conversion between times and days.
    """

    days: Modes
    time_encoding: TimeEncoding

    def __setstate__(self, state: dict[str, Any]) -> None:
        _set_dated_state(self, state)

    def __repr__(self) -> str:
        return repr(self.days)

    @property
    def probabilities(self) -> dict[int, float]:
        """The posterior probability of each number of modes."""
        return self.days.probabilities

    def positions(self, count: int | None = None) -> DatedEstimate:
        """Estimate the times of the modes, as `Modes.positions` does."""
        return DatedEstimate(self.days.positions(count), self.time_encoding)

    def within(self, lower: Times | str, upper: Times | str) -> DatedModes:
        """Select the modes between two times, as `Modes.within` does."""
        ends = self.time_encoding.encode_pair((lower, upper), "lower and upper")
        return DatedModes(self.days.within(*ends), self.time_encoding)


def restore_dated(record: storage.Record, version: int) -> DatedFit:
    """Rebuild a dated fit from its record. Released pickles name this function."""
    saved = record["calendar"]
    if version == 2:
        encoding = _decode_format_2_encoding(saved["dates"], saved["zone"])
    else:
        encoding = TIME_ENCODING.decode(saved)
    return DatedFit(restore_fit(record["fit"], version), encoding)


def _decode_format_2_encoding(has_dates: bool, zone: str) -> TimeEncoding:
    return TimeEncoding("date" if has_dates else "duration", zone)


def _set_dated_state(instance: object, state: dict[str, Any]) -> None:
    """Pickles of format 3 store `time_encoding` under the key "calendar"."""
    time_encoding = state.get("time_encoding", state.get("calendar"))
    vars(instance).update(days=state["days"], time_encoding=time_encoding)
