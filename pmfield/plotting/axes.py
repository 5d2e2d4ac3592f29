"""Labels, dates and durations on the axes of any plot."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.collections import Collection
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.ticker import (
    AutoLocator,
    Locator,
    LogFormatterSciNotation,
    LogLocator,
    NullLocator,
)
from matplotlib.transforms import Affine2D, Transform
from matplotlib.typing import ColorType

from pmfield.data.formatting import format_number
from pmfield.data.time_encoding import (
    DAYS_PER_UNIT,
    NUMERIC_ENCODING,
    TimeEncoding,
    choose_time_unit,
)
from pmfield.kernels.compile import Array

# In font sizes. `Axis.get_tick_space` assumes the first for every label of an x axis.
_DEFAULT_LABEL_WIDTH = 3.0
_DIGIT_WIDTH = 0.64


def escape_label(name: object) -> str:
    """Return a name as text, in which Matplotlib will not read "$" as mathematics."""
    text = ", ".join(map(str, name)) if isinstance(name, tuple) else str(name)
    return text.replace("$", r"\$")


def get_axes_state(ax: Axes) -> dict[str, Any]:
    """Return the state that the plots on `ax` share, until it is cleared."""
    # `Axes.clear` replaces the title object, and so discards the state.
    return vars(ax.title).setdefault("_pmfield", {})


def get_next_color(ax: Axes) -> ColorType:
    """Take the next colour from the property cycle of `ax`."""
    (line,) = ax.plot([], [])
    line.remove()
    return line.get_color()


def annotate_hidden_rows(
    ax: Axes, outside_count: float, omitted_count: int = 0
) -> None:
    """State how many rows are not shown, in total over all the fits on `ax`."""
    state = get_axes_state(ax)
    counts = np.add(
        state.get("hidden_counts", 0), [round(outside_count), omitted_count]
    )
    state["hidden_counts"] = counts
    phrases = [
        f"{count:,} {noun}{'s' if count > 1 else ''} {status}"
        for count, noun, status in zip(
            counts, ("value", "row"), ("out of view", "left out"), strict=True
        )
        if count
    ]
    if not phrases:
        return
    if "annotation" not in state:
        # Inside the axes, because a title may span their whole width.
        state["annotation"] = ax.annotate(
            "",
            (1, 1),
            (-3, -3),
            xycoords="axes fraction",
            textcoords="offset points",
            ha="right",
            va="top",
            size="x-small",
            color="0.4",
            bbox={"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 1},
        )
    state["annotation"].set_text("; ".join(phrases))


def label_value_axis(
    axis: Axis, name: str, time_encoding: TimeEncoding = NUMERIC_ENCODING
) -> str:
    """Label an axis of values, unless it has a label, and tick it in dates or a unit.

    Times are always drawn in days, so that plots can be overlaid. Returns the unit of
    time that suits the axis, or "" for plain numbers.
    """
    lower, upper = np.sort(axis.get_view_interval())
    unit = ""
    if isinstance(locator := axis.get_major_locator(), _ScaledLocator):
        unit = locator.unit
    elif time_encoding.kind == "duration":
        is_log = axis.get_scale() == "log"
        unit = choose_time_unit(np.sqrt(lower * upper) if is_log else upper - lower)
        scale_ticks(axis, unit, 1 / DAYS_PER_UNIT[unit])
    elif time_encoding.kind == "date":
        unit = choose_time_unit(upper - lower)
        zone = None if time_encoding.cyclic else time_encoding.zone or None
        axis.axis_date(zone)
        axis.set_major_locator(dates := AutoDateLocator(zone, minticks=3, maxticks=8))
        axis.set_major_formatter(
            ConciseDateFormatter(dates, zone, show_offset=not time_encoding.cyclic)
        )
    elif type(axis.get_major_formatter()) is LogFormatterSciNotation:
        axis.set_major_formatter(_LogFormatter())
        axis.set_minor_formatter(_LogFormatter())
    elif type(locator) is AutoLocator and isinstance(axis, XAxis):
        axis.set_major_locator(_LabelWidthLocator())
    if not axis.get_label_text():
        if time_encoding.kind == "duration":
            name = f"{name} ({unit}s)" if name else f"{unit}s"
        axis.set_label_text(escape_label(name))
    return unit


def label_rate_axis(axis: Axis, quantity: str, unit: str, suffix: str = "") -> None:
    """Label an axis of densities or hazards, which for times are per `unit`."""
    if unit and not isinstance(axis.get_major_locator(), _ScaledLocator):
        scale_ticks(axis, unit, DAYS_PER_UNIT[unit])
        quantity += f" per {unit}"
    if not axis.get_label_text():
        axis.set_label_text(quantity + suffix)


def scale_ticks(axis: Axis, unit: str, factor: float) -> None:
    """Put the ticks at round values of `factor` times the coordinate."""
    locator = LogLocator() if axis.get_scale() == "log" else AutoLocator()
    axis.set_major_locator(_ScaledLocator(locator, unit, factor))
    axis.set_major_formatter(lambda value, _: f"{value * factor:.6g}".replace("-", "−"))
    axis.set_minor_locator(NullLocator())


class _LogFormatter(LogFormatterSciNotation):
    """Label 1, 2 and 5 of a short log axis, where labels such as 2×10¹ overlap."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        assert self.axis is not None
        lower, upper = sorted(self.axis.get_view_interval())
        if not 5 * lower < upper < 100 * lower:
            return super().__call__(x, pos)
        return format_number(x) if f"{x:e}"[0] in "125" else ""


class _LabelWidthLocator(AutoLocator):
    """Use fewer ticks than `AutoLocator` where their labels would overlap."""

    def __call__(self) -> Any:
        assert isinstance(self.axis, Axis)
        axis_length = _DEFAULT_LABEL_WIDTH * self.axis.get_tick_space()
        view_length = np.ptp(self.axis.get_view_interval())
        self.set_params(nbins="auto")
        ticks = super().__call__()
        for bin_count in range(len(ticks) - 2, 1, -1):
            labels = self.axis.get_major_formatter().format_ticks(list(ticks))
            digit_count = max(sum(map(str.isdigit, label)) for label in labels)
            # Two more digit widths allow for a sign or a decimal point, and a gap.
            label_width = _DIGIT_WIDTH * (digit_count + 2)
            if axis_length * (ticks[1] - ticks[0]) >= label_width * view_length:
                break
            self.set_params(nbins=bin_count)
            ticks = super().__call__()
        return ticks


class _ScaledLocator(Locator):
    def __init__(self, locator: Locator, unit: str, factor: float) -> None:
        self.locator = locator
        self.unit = unit
        self.factor = factor

    def __call__(self) -> Any:
        assert self.axis is not None
        self.locator.set_axis(self.axis)
        ends = np.multiply(self.axis.get_view_interval(), self.factor)
        return np.divide(self.locator.tick_values(*ends), self.factor)


def compute_epoch_shift(time_encoding: TimeEncoding) -> float:
    """Return the Matplotlib coordinate of day 0, or 0 if the values are not dates."""
    if time_encoding.kind != "date":
        return 0.0
    return float(date2num(np.datetime64(time_encoding.origin, "us")))


@contextmanager
def draw_in_days(
    ax: Axes, x_encoding: TimeEncoding, y_encoding: TimeEncoding = NUMERIC_ENCODING
) -> Iterator[None]:
    """Let the block draw dates in encoded days, for any Matplotlib `date.epoch`."""
    shift = np.array([compute_epoch_shift(x_encoding), compute_epoch_shift(y_encoding)])
    if not shift.any():
        yield
        return
    earlier_artists = set(ax.get_children())
    _shift_limits(ax, -shift)
    try:
        yield
    finally:
        for artist in set(ax.get_children()) - earlier_artists:
            _shift_artist(artist, ax.transData, shift)
        _shift_limits(ax, shift)


def _shift_limits(ax: Axes, shift: Array) -> None:
    x_limits, y_limits = ax.viewLim.get_points().T + shift[:, None]
    ax.dataLim.set_points(ax.dataLim.get_points() + shift)
    ax.set_xlim(*x_limits, auto=None)
    ax.set_ylim(*y_limits, auto=None)


def _shift_artist(artist: Artist, data_transform: Transform, shift: Array) -> None:
    def translate(transform: Transform) -> Transform:
        is_in_data = transform.contains_branch_separately(data_transform)
        return Affine2D().translate(*shift * is_in_data) + transform

    artist.set_transform(translate(Artist.get_transform(artist)))
    if isinstance(artist, Collection):
        artist.set_offset_transform(translate(artist.get_offset_transform()))
    artist.sticky_edges.x[:] = [x + shift[0] for x in artist.sticky_edges.x]
    artist.sticky_edges.y[:] = [y + shift[1] for y in artist.sticky_edges.y]
