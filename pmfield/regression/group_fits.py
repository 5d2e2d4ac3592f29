"""The result of `fit_groups`."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pmfield.core.estimate import Estimate, format_number
from pmfield.data.support import Bound
from pmfield.io import storage
from pmfield.progress import track_progress
from pmfield.regression.contents import Contents
from pmfield.regression.fits import build_fit
from pmfield.regression.result import RegressionResult, decode_record
from pmfield.regression.rows import Indices
from pmfield.regression.summaries import (
    Summary,
    equalize_null_draws,
    estimate_summaries,
    name_summaries,
)
from pmfield.results.fit import SUMMARY_DRAWS, Fit
from pmfield.validation import as_probability, raise_if_any

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes

_MIN_DRAW_COUNT = 200
_TOTAL_DRAW_COUNT, _FORMAT_4_DRAW_COUNT = 25_000, 100_000  # Over all the groups.
_CACHED_FIT_COUNT = 32
_TABLE_COLUMNS = (
    "group",
    "size",
    "summary",
    "estimate",
    "lower",
    "upper",
    "extrapolated",
)


class GroupFits(RegressionResult, Mapping[Hashable, Fit]):
    """A mapping from each label to a `Fit`. Build one with `fit_groups` or `load`.

    The draws of the groups are joint: draw k of every group comes from one draw of the
    whole model. Each has 1000, or past 25 groups fewer, down to 200.

    Examples
    --------
    >>> y = np.random.default_rng(0).normal([0, 3], size=(200, 2)).ravel()
    >>> groups = pmf.fit_groups(y, ["a", "b"] * 200)
    >>> list(groups)
    ['a', 'b']
    >>> print(f"{groups['b'].mean():.0f}")
    3
    """

    _record_kind = "groups"

    __eq__, __hash__ = object.__eq__, object.__hash__  # type: ignore[assignment]

    def __init__(self, contents: Contents) -> None:
        super().__init__(contents)
        self._indices = contents.covariates.items[0].level_indices
        total = _FORMAT_4_DRAW_COUNT if self._has_format_4 else _TOTAL_DRAW_COUNT
        self._draw_count = int(
            np.clip(total // len(self), _MIN_DRAW_COUNT, SUMMARY_DRAWS)
        )
        self._get_fit = lru_cache(_CACHED_FIT_COUNT)(self._build_fit)

    def __getitem__(self, label: Hashable) -> Fit:
        return self._decode(self._get_fit(self._indices[label]))

    def __contains__(self, label: object) -> bool:
        return label in self._indices

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)

    def __repr__(self) -> str:
        title = (
            f"Fits of {format_number(self.size, 6)} values of {self.contents.name}, in "
            f"{len(self)} groups by {self.contents.covariates.names[0]}"
        )
        return self._describe(title.removesuffix(" by group"), "The groups are")

    @property
    def relations(self) -> dict[str, float]:
        """The probability of each relation between the groups. They add up to 1.

        The groups are "identical", "shifted and scaled" copies of one shape, "related"
        in shape, or "unrelated".
        """
        return dict(self.contents.relations)

    @property
    def shares(self) -> dict[Hashable, float]:
        """Each group's fraction of the rows, with their counts and weights."""
        return dict(zip(self, self.contents.group_shares.tolist(), strict=True))

    def table(
        self,
        summaries: Summary | Iterable[Summary] | Mapping[str, Summary] = ("mean", "sd"),
        prob: float = 0.9,
        *,
        horizon: Bound = None,
        given: Bound = None,
        reference: Hashable = None,
    ) -> pd.DataFrame:
        """Tabulate the posterior mean and interval of summaries of each group.

        The difference between two estimates is the mean of their `contrast`.

        Parameters
        ----------
        summaries : str, callable, or an iterable or mapping of those
            Each is "mean", "sd", "median", "restricted mean", "survival", "hazard
            ratio" or a function of a `Density`. A mapping names them. A function with
            several values gets a row for each.
        prob : float, default 0.9
            The posterior probability of each interval.
        horizon : float, date or duration, optional
            The time at which "restricted mean" caps y, at which "survival" is taken,
            and up to which "hazard ratio" compares the cumulative hazards. The default
            is the 90th percentile of the recorded times.
        given : float, date or duration, optional
            Summarise only the values above this, such as the lives that reach an age.
        reference : hashable, optional
            The group in the denominator of "hazard ratio". The default is the first.

        Returns
        -------
        pandas.DataFrame
            One row for each group and summary, with the columns group, size, summary,
            estimate, lower, upper and extrapolated.

        Examples
        --------
        >>> y = np.random.default_rng(0).normal([0, 3], size=(200, 2)).ravel()
        >>> groups = pmf.fit_groups(y, ["a", "b"] * 200)
        >>> groups.table("sd")["estimate"].round().tolist()
        [1.0, 1.0]
        """
        prob, start = as_probability(prob), self._encode_value(given, "given")
        named = name_summaries(summaries)
        queries = [self._build_query(s, horizon, start) for s in named.values()]
        reference_index = 0 if reference is None else self._find_index(reference)
        baselines = estimate_summaries(self._build_fit(reference_index, start), queries)
        is_null = self.contents.inference.distribution.find_null_draws(self._draw_count)
        records = []
        for label, index in track_progress(self._indices.items(), "groups"):
            estimates = estimate_summaries(self._build_fit(index, start), queries)
            for name, query, estimate, baseline in zip(
                named, queries, estimates, baselines, strict=True
            ):
                if estimate.draws.shape == baseline.draws.shape:
                    estimate = equalize_null_draws(estimate, baseline, is_null)
                estimate = estimate / baseline if query.is_ratio else estimate
                values = np.reshape([estimate.mean, *estimate.interval(prob)], (3, -1))
                records += [
                    (
                        label,
                        self.contents.group_sizes[index],
                        f"{name}[{k}]" if estimate.draws.ndim > 1 else name,
                        *pd.Index(self._decode(triple, query.answer_name)),
                        estimate.extrapolated,
                    )
                    for k, triple in enumerate(values.T)
                ]
        return pd.DataFrame(records, columns=_TABLE_COLUMNS)

    def contrast(
        self,
        first: Hashable,
        second: Hashable,
        summary: Summary = "mean",
        *,
        horizon: Bound = None,
        given: Bound = None,
    ) -> Estimate:
        """Return the posterior of the difference in a summary between two groups.

        It is exactly 0 in the draws in which all the groups are identical.

        Parameters
        ----------
        first, second : hashable
            The labels of the groups.
        summary : str or callable, default "mean"
            As in `table`.
        horizon, given : float, date or duration, optional
            As in `table`.

        Returns
        -------
        Estimate
            The summary of `first` minus that of `second`. For "hazard ratio", it is the
            cumulative hazard of `first` over that of `second`.

        Examples
        --------
        >>> y = np.random.default_rng(0).normal([0, 3], size=(200, 2)).ravel()
        >>> groups = pmf.fit_groups(y, ["a", "b"] * 200)
        >>> print(f"{groups.contrast('b', 'a'):.0f}")
        3 (90%: 3 to 3)
        """
        start = self._encode_value(given, "given")
        query = self._build_query(summary, horizon, start)
        fits = [self._get_fit(self._find_index(k), start) for k in (first, second)]
        return self._compare(fits[0], fits[1], query)

    def plot(
        self,
        ax: Axes | None = None,
        *,
        kind: str = "overlay",
        scale: str = "auto",
        prob: float = 0.9,
        labels: Iterable[Hashable] | None = None,
        log: bool | None = None,
        sort: Summary | None = None,
        given: Bound = None,
    ) -> Axes:
        """Draw the density of each group, with its band.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on.
        kind : {"overlay", "ridge", "violin", "cdf", "sf", "hazard"}, default "overlay"
            The last three overlay those curves in place of the densities.
        scale : {"auto", "equal", "share", "height"}, default "auto"
            Whether the densities have equal areas, areas equal to `shares`, or equal
            heights. "auto" gives equal areas, unless one narrow ridge or violin would
            flatten the rest.
        prob : float, default 0.9
            The posterior probability of each band.
        labels : iterable, optional
            The groups to draw, in order. The default is all of them.
        log : bool, optional
            Whether y is on a log axis. By default it is if the data span decades.
        sort : {"mean", "sd", "median"} or callable, optional
            The summary by which to put the groups in increasing order.
        given : float, date or duration, optional
            Draw only the values above this, as for survival curves from a chosen age.
            With delayed entry, the default is the latest of the groups' first entries.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.

        Examples
        --------
        >>> y = np.random.default_rng(0).normal([0, 3], size=(200, 2)).ravel()
        >>> groups = pmf.fit_groups(y, ["a", "b"] * 200)
        >>> ax = groups.plot(kind="violin")
        """
        from pmfield.regression.plots.groups import Group, plot_groups

        labels = list(self if labels is None else labels)
        is_unknown = [label not in self for label in labels]
        raise_if_any(is_unknown or True, "labels", "name no group")
        start, shares = self._encode_value(given, "given"), self.contents.group_shares
        if given is None and kind != "hazard":
            start = max(map(self._find_first_entry, labels))
        groups = (
            Group(label, np.array([float(k)]), self._get_fit(k, start), shares[k])
            for label, k in zip(labels, map(self._find_index, labels), strict=True)
        )
        title = self.contents.covariates.names[0]
        return plot_groups(
            self.contents, groups, title, ax, kind, scale, prob, log, sort
        )

    def to_datatree(self) -> xr.DataTree:
        """Export the joint draws for ArviZ.

        Returns
        -------
        xarray.DataTree
            Draws of each group's density, mean, sd and median, and the observed data.

        Examples
        --------
        >>> y = np.random.default_rng(0).normal([0, 3], size=(200, 2)).ravel()
        >>> groups = pmf.fit_groups(y, ["a", "b"] * 200)
        >>> groups.to_datatree().posterior["mean"].dims
        ('chain', 'draw', 'group')
        """
        from pmfield.regression.export import build_datatree

        labels, rows = self.contents.covariates.items[0], self.contents.rows
        return build_datatree(
            map(self._build_fit, range(len(self))),
            "group",
            {"group": labels.to_coordinate(np.arange(len(self), dtype=float))},
            rows,
            {} if rows is None else {"group": labels.to_coordinate(rows.x[:, 0])},
        )

    @cached_property
    def _row_indices(self) -> list[Indices]:
        """The indices of each group's rows."""
        levels = self._get_rows("A group's data").x[:, 0].astype(int)
        stops = np.bincount(levels, minlength=len(self)).cumsum()
        return np.split(levels.argsort(kind="stable"), stops[:-1])

    def _find_index(self, label: Hashable) -> int:
        if label not in self:
            raise ValueError(f"There is no group {label!r} among the {len(self)}.")
        return self._indices[label]

    def _find_first_entry(self, label: Hashable) -> float:
        """Return the least lower limit of truncation among a group's rows."""
        if (rows := self.contents.rows) is None:
            return -np.inf
        limits = rows.lower_limits[self._row_indices[self._indices[label]]]
        return float(limits.min()) if limits.size else -np.inf

    def _build_fit(self, index: int, given: float = -np.inf) -> Fit:
        rows = self.contents.rows
        return build_fit(
            self.contents,
            np.array([[float(index)]]),
            rows=None if rows is None else rows.take(self._row_indices[index]),
            size=float(self.contents.group_sizes[index]),
            is_group=True,
            draw_count=self._draw_count,
            given=given,
        )


def restore_groups(record: storage.Record, version: int) -> GroupFits:
    return GroupFits(decode_record(record))
