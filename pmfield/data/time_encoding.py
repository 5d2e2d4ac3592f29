"""Encode dates and durations as numbers of days, in which the models work."""

import datetime
import re
from typing import Any, NamedTuple

import numpy as np

from pmfield.data.containers import as_native_column
from pmfield.data.formatting import format_number
from pmfield.data.support import as_pair
from pmfield.kernels.compile import Array
from pmfield.validation import materialize, raise_if_any

DAYS_PER_UNIT = {  # The longest unit comes first.
    "year": 365.25,
    "day": 1.0,
    "hour": 1 / 24,
    "minute": 1 / 1440,
    "second": 1 / 86_400,
    "millisecond": 1 / 86_400e3,
    "microsecond": 1 / 86_400e6,
}
_DAY = np.timedelta64(1, "D")
_EPOCH = "1970-01-01"
_MAX_DAYS = 1e8  # About the range of datetime64[us].
_MAX_NANOSECOND_DAYS = 1e5  # About the range of datetime64[ns].
# Days since 1970 resolve 0.3 microseconds, which is too coarse below this spread.
_NANOSECOND_SPREAD = np.timedelta64(10, "ms")


class TimeEncoding(NamedTuple):
    """How a column maps to numbers. For plain numbers it is the identity."""

    kind: str = "number"  # Or "date" or "duration".
    # The time zone of the dates, if they have one. A bare offset, such as "+01:00",
    # marks a cycle of dates from several zones. Each is read on its own clock.
    zone: str = ""
    # Dates count days from here. If it is written in nanoseconds, so are the results.
    origin: str = _EPOCH
    cyclic: bool = False  # Whether dates follow the local clock, not the elapsed time.
    # Set for whole days in a time zone, which daylight saving would make uneven. They
    # follow the local clock less this many days, and so stay close to UTC.
    utc_offset: float | None = None

    @property
    def is_temporal(self) -> bool:
        return self.kind != "number"

    @property
    def difference_encoding(self) -> TimeEncoding:
        """The encoding of a difference between two values."""
        return DURATION_ENCODING if self.is_temporal else NUMERIC_ENCODING

    @property
    def offset(self) -> float:
        """The origin, in days since 1970."""
        return float((self._origin_date - np.datetime64(_EPOCH)) / _DAY)

    @property
    def _follows_local_clock(self) -> bool:
        return self.cyclic or self.utc_offset is not None

    @property
    def _origin_date(self) -> np.datetime64:
        return np.datetime64(self.origin, "us")

    def encode(self, values: Any, name: str, period_fraction: float = 0.5) -> Any:
        """Convert to days of the same shape. NaT becomes NaN, and a mask is kept.

        A pandas Period becomes the instant at `period_fraction` of its span.
        """
        if not self.is_temporal or values is None:
            return values
        if not isinstance(values, np.ndarray):
            values = materialize(as_native_column(values))
        if np.ma.isMaskedArray(values):
            days = self.encode(values.data, name, period_fraction)
            return np.ma.array(days, mask=values.mask)
        index = _as_index(values)
        if index.dtype.kind in "biuf":
            # Infinity, NaN and a duration of 0 mean the same in every unit.
            days = index.to_numpy(float, na_value=np.nan)
            if (np.isfinite(days) & ((days != 0) | (self.kind == "date"))).any():
                raise ValueError(
                    f"{name} must be {self.kind}s, as the data are, not numbers."
                )
        else:
            try:
                days = self._subtract_origin(index, period_fraction) / _DAY
                days -= self.utc_offset or 0
            except (TypeError, ValueError) as error:
                raise ValueError(f"{name} must be {self.kind}s: {error}") from None
        return days.reshape(np.shape(values))[()]

    def encode_pair(self, pair: Any, name: str) -> Any:
        """Convert (lower, upper) to days. None or NaT is an open end.

        The range includes the whole span of a Period at either end.
        """
        if not self.is_temporal or pair is None:
            return pair
        lower, upper = as_pair(pair, name)
        return (
            _fill_missing(self.encode(lower, name, period_fraction=0), -np.inf),
            _fill_missing(self.encode(upper, name, period_fraction=1), np.inf),
        )

    def decode(self, days: Any) -> Any:
        """Convert days to NumPy times, or to pandas dates if there is a time zone.

        An infinite number of days becomes NaT.
        """
        if not self.is_temporal:
            return days
        times = self._add_origin(np.add(days, self.utc_offset or 0))
        if not self.zone:
            return times[()]
        import pandas as pd

        clock_zone = self.zone if self._follows_local_clock else "UTC"
        dates = _localize(pd.DatetimeIndex(times.ravel()), clock_zone)
        dates = dates.tz_convert(self.zone)
        return dates if times.ndim == 1 else dates.to_numpy().reshape(times.shape)[()]

    def to_local_time(self, days: Array) -> Any:
        """Decode a vector to NumPy times, with dates as the local clock shows them."""
        times = self.decode(days)
        return times.tz_localize(None).to_numpy() if self.zone else times

    def format_value(self, value: float, spread: float = 0.0, digits: int = 4) -> str:
        """Format a value precisely enough to show differences of the size `spread`."""
        value = value + 0  # Turns -0.0 into 0.0.
        if not self.is_temporal or not abs(value) < _MAX_DAYS:
            return format_number(value, digits)
        if self.kind == "duration":
            unit = choose_time_unit(spread or abs(value))
            number = f"{value / DAYS_PER_UNIT[unit]:.{min(digits, 6)}g}"
            return f"1 {unit}" if number == "1" else f"{number} {unit}s"
        for code, unit in (("D", "day"), ("m", "minute"), ("s", "second")):
            if spread > 30 * DAYS_PER_UNIT[unit]:
                # The cast truncates, so half a unit is added to round.
                times = self.to_local_time(np.array([value + DAYS_PER_UNIT[unit] / 2]))
                return str(times.astype(f"M8[{code}]")[0]).replace("T", " ")
        times = self.to_local_time(np.array([value]))
        return str(np.datetime_as_string(times, "auto")[0]).replace("T", " ")

    def _subtract_origin(self, index: Any, period_fraction: float) -> Any:
        """Return the timedelta64 from the origin to each value."""
        import pandas as pd

        if self.kind == "duration":
            if index.inferred_type == "time":
                index = index.map(datetime.time.isoformat, na_action="ignore")
            return pd.to_timedelta(index).to_numpy()
        if isinstance(index, pd.PeriodIndex):
            starts = index.to_timestamp()
            index = starts + ((index + 1).to_timestamp() - starts) * period_fraction
        if self.zone.startswith(("+", "-")):
            index = pd.Index([pd.Timestamp(date).tz_localize(None) for date in index])
        elif index.dtype == object and _get_zone_name(_get_first(index)):
            index = pd.to_datetime(index, utc=True)
        dates = pd.DatetimeIndex(index)
        if dates.tz is None and self.zone and not self._follows_local_clock:
            dates = _localize(dates, self.zone)
        if dates.tz is not None:
            if not self.zone:
                raise ValueError("these have a time zone, and the data have none.")
            dates = dates.tz_convert(self.zone if self._follows_local_clock else "UTC")
        return dates.tz_localize(None).to_numpy() - self._origin_date

    def _add_origin(self, days: Any) -> Any:
        """Return datetime64 or timedelta64 values, with no time zone."""
        days = np.where(np.abs(days) < _MAX_DAYS, days, np.nan)
        magnitudes = np.abs(days)
        needs_nanoseconds = np.datetime64(self.origin).dtype == "M8[ns]" or (
            self.kind == "duration" and 0 < np.nansum(magnitudes) < 1e-8 * days.size
        )
        is_in_range = not (np.abs(days + self.offset) > _MAX_NANOSECOND_DAYS).any()
        if needs_nanoseconds and is_in_range:
            spans = np.round(days * 86_400e9).astype("m8[ns]")
        else:
            spans = np.round(days * 86_400e6).astype("m8[us]")
        return np.asarray(self._origin_date + spans if self.kind == "date" else spans)


NUMERIC_ENCODING = TimeEncoding()
DURATION_ENCODING = TimeEncoding("duration")


def detect_time_encoding(values: Any, cyclic: bool = False) -> TimeEncoding:
    """Choose the encoding of a scalar, or of a column from `as_native_column`."""
    if getattr(getattr(values, "dtype", None), "kind", "O") not in "OmM":
        return NUMERIC_ENCODING
    if isinstance(values, float):
        return NUMERIC_ENCODING
    index = _as_index(materialize(values))
    first = _get_first(index)
    if index.dtype.kind == "m" or isinstance(first, datetime.timedelta | datetime.time):
        return TimeEncoding("duration", origin=_choose_origin(index))
    if index.dtype.kind != "M" and not hasattr(first, "year"):
        return NUMERIC_ENCODING
    zone = _get_zone_name(first)
    if index.dtype == object:
        zones = np.array([_get_zone_name(date) for date in index.dropna()])
        if zones.any():
            raise_if_any(zones == "", "dates", "have no time zone, unlike the others")
        if cyclic and (zones != zone).any():
            zone = first.isoformat()[-len("+00:00") :]
    encoding = TimeEncoding("date", zone, _choose_origin(index), bool(cyclic))
    if zone and not cyclic:
        dates = _take_subsample(index)
        local_days = encoding._replace(cyclic=True).encode(dates, "dates")
        gaps = np.diff(np.unique(local_days))
        if gaps.size > 1 and np.allclose(gaps, gaps.round().clip(min=1), 0, 1e-9):
            utc_offset = local_days[0] - encoding.encode(dates[:1], "dates")[0]
            return encoding._replace(utc_offset=round(float(utc_offset) * 1440) / 1440)
    return encoding


def as_periods(values: Any) -> Any:
    """Return a column of calendar periods as a PeriodIndex, and any other as None."""
    dtype = getattr(values, "dtype", None)
    if getattr(dtype, "kind", "") not in ("O", "M") or np.ma.isMaskedArray(values):
        return None
    import pandas as pd

    index = _as_index(values)
    if isinstance(dtype, np.dtype) and dtype.name in ("datetime64[Y]", "datetime64[M]"):
        return index.to_period(np.datetime_data(dtype)[0])
    return index if isinstance(index, pd.PeriodIndex) else None


def choose_time_unit(days: float) -> str:
    """Return the unit in which a duration is easiest to read."""
    units = (unit for unit, length in DAYS_PER_UNIT.items() if days >= 2.5 * length)
    return "day" if days in (0, 1) else next(units, "microsecond")


def _choose_origin(index: Any) -> str:
    """Return the epoch or, for times that need nanoseconds, the start of their day."""
    if index.dtype.kind not in "mM":
        return _EPOCH
    subsample = _take_subsample(index)
    times = np.unique(subsample.to_numpy(f"{index.dtype.kind}8[{_get_unit(index)}]"))
    quartile = times.size // 4
    if times.size < 2 or times[-1 - quartile] - times[quartile] > _NANOSECOND_SPREAD:
        return _EPOCH
    day = times[quartile].astype("M8[D]") if index.dtype.kind == "M" else _EPOCH
    return f"{day}T00:00:00.000000000"


def _take_subsample(index: Any) -> Any:
    return index[:: 1 + len(index) // 1000].dropna()


def _get_unit(index: Any) -> str:
    return getattr(index, "unit", "s")  # Arrow's dates are whole days and have none.


def _as_index(values: Any) -> Any:
    """Flatten to a pandas Index, with a temporal dtype wherever one fits."""
    import pandas as pd

    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, pd.CategoricalDtype):
        values = np.asarray(values, dtype=object)
    elif isinstance(dtype, pd.ArrowDtype):
        values = as_native_column(pd.array(values).__arrow_array__())
    elif hasattr(values, "dims"):
        values = values.data
    if not isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        values = np.ravel(np.asarray(values))
    index = pd.Index(values, tupleize_cols=False)
    return index.infer_objects() if index.dtype == object else index


def _get_first(index: Any) -> Any:
    return next(iter(index.dropna()[:1]), None)


def _get_zone_name(date: Any) -> str:
    """Return a name of the date's time zone that pandas can parse, or ""."""
    if (zone := getattr(date, "tzinfo", None)) is None:
        return ""
    if name := getattr(zone, "key", getattr(zone, "zone", None)):
        return name
    if path := re.search(r"zoneinfo/(.+)'", repr(zone)):  # The repr of dateutil.
        return path[1]
    return str(datetime.timezone(date.utcoffset()))


def _localize(dates: Any, zone: str) -> Any:
    """Attach a zone. Ambiguous times are standard time; skipped ones move forward."""
    return dates.tz_localize(zone, np.zeros(len(dates), bool), "shift_forward")


def _fill_missing(days: Any, fill_value: float) -> Any:
    where: Any = np.ma.where if np.ma.isMaskedArray(days) else np.where
    return where(np.isnan(days), fill_value, days)[()]
