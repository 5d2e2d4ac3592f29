"""What `ConditionalFit` and `GroupFits` have in common."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pmfield.core.estimate import Estimate
from pmfield.io import storage
from pmfield.io.loading import restore
from pmfield.kernels.compile import Array
from pmfield.regression.contents import Contents, decode_contents, encode_contents
from pmfield.regression.effects import tabulate_effects
from pmfield.regression.format_4.distribution import REFIT_ADVICE, Format4Distribution
from pmfield.regression.format_4.records import decode_format_4
from pmfield.regression.interface import Inference
from pmfield.regression.labels import serialize_labels
from pmfield.regression.observations import compute_midpoints
from pmfield.regression.residuals import compute_residuals
from pmfield.regression.rows import RowBlock
from pmfield.regression.summaries import (
    SURVIVAL_SUMMARIES,
    Query,
    Summary,
    check_summary,
    equalize_null_draws,
    estimate_summaries,
)
from pmfield.results.base import Result
from pmfield.results.dated import decode_times, get_answer_encoding
from pmfield.results.fit import Fit
from pmfield.univariate.row_removal import MIN_SIZE
from pmfield.validation import RandomState, as_floats

if TYPE_CHECKING:
    import pymc as pm
    from matplotlib.figure import FigureBase

    from pmfield.diagnostics.agreement import Agreement

# Few rows are at risk beyond this quantile of the recorded times.
_DEFAULT_HORIZON_LEVEL = 0.9


class RegressionResult(Result):
    def __init__(self, contents: Contents) -> None:
        self.contents = contents

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle can hold labels of any type, and a file cannot.
        record = storage.normalize_record(self._encode_numbers(include_rows=True))
        record |= self._encode_levels(tuple)
        return restore, (self._record_kind, record, storage.FORMAT_VERSION)

    @property
    def size(self) -> float:
        """The effective sample size, allowing for weights, copies and dependence."""
        return self.contents.inference.size

    @property
    def notes(self) -> list[str]:
        """What was found out about the values of y, taken together."""
        return list(self.contents.inference.notes)

    @property
    def log_evidence(self) -> float:
        """log p(y) given the covariates, in the units of `Fit.log_evidence`.

        It is averaged over the bases, their terms and the groups' own fits. Heaps are
        not scored, so compare it with a `Fit` only if y has none.
        """
        return self.contents.inference.log_evidence

    @property
    def log_bayes_factor(self) -> float:
        """For a distribution that depends on the covariates, against a single one."""
        return self.contents.inference.log_bayes_factor

    @property
    def weights(self) -> dict[str, float]:
        """Each model's weight, heaviest first, given that there is an effect."""
        return dict(self.contents.inference.model_weights)

    def effects(self) -> pd.DataFrame:
        """Tabulate the probability that each covariate changes each aspect of y.

        Returns
        -------
        pandas.DataFrame
            A row for each covariate, and for each pair whose interaction was
            considered. The columns are "location", "scale", "shape" and, if y has
            point masses, "atoms".

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> x = {"a": rng.random(300), "b": rng.random(300)}
        >>> model = pmf.fit_conditional(rng.normal(5 * x["a"]), x)
        >>> model.effects().loc[["a", "b"], "location"].round().tolist()
        [1.0, 0.0]
        """
        self._require_current_format("effects")
        return tabulate_effects(self.contents.inference, self.contents.covariates)

    def residuals(self, random_state: RandomState = 0) -> Array:
        """Return cdf(y) for each row, which is uniform if the model is right.

        A row that is rounded, censored, noisy or on an atom gets a random point of the
        range that it covers. A truncated row is ranked within its limits.

        Parameters
        ----------
        random_state : int or numpy.random.Generator, default 0
            The source of random numbers.

        Returns
        -------
        numpy.ndarray
            One value from 0 to 1 for each input row. It is NaN if the row was not
            used, or is not among the 100,000 that are kept of a Dask DataFrame.

        Examples
        --------
        >>> t = np.linspace(0, 10, 300)
        >>> model = pmf.fit_conditional(np.random.default_rng(0).normal(t), t)
        >>> print(f"{model.residuals().mean():.1f}")
        0.5
        """
        contents, rng = self.contents, np.random.default_rng(random_state)
        levels = compute_residuals(contents, self._get_rows("residuals"), rng)
        residuals = np.full(contents.input_row_count, np.nan)
        residuals[contents.positions] = levels
        return residuals

    def plot_calibration(
        self,
        figure: FigureBase | None = None,
        *,
        covariates: Iterable[str] | None = None,
    ) -> FigureBase:
        """Draw how far the residuals are from uniform, overall and by covariate.

        Parameters
        ----------
        figure : matplotlib.figure.Figure or SubFigure, optional
            The figure to add the panels to. The default is a new one.
        covariates : iterable of str, optional
            The covariates that get a panel. The default is up to 11 of them, with the
            most probable effects.

        Returns
        -------
        matplotlib.figure.Figure or SubFigure

        Examples
        --------
        >>> t = np.linspace(0, 10, 300)
        >>> model = pmf.fit_conditional(np.random.default_rng(0).normal(t), t)
        >>> figure = model.plot_calibration()
        """
        from pmfield.regression.plots.calibration import plot_calibration

        rows = self._get_rows("plot_calibration")
        return plot_calibration(self.contents, rows, figure, covariates)

    def to_pymc(self) -> pm.Model:
        """Build the heaviest model in PyMC, to sample or to extend.

        Returns
        -------
        pymc.Model

        Examples
        --------
        >>> t = np.linspace(0, 10, 300)
        >>> model = pmf.fit_conditional(np.random.default_rng(0).normal(t), t)
        >>> pymc_model = model.to_pymc()  # doctest: +SKIP
        """
        self._require_current_format("to_pymc")
        self._get_rows("to_pymc")
        from pmfield.regression.engine.pymc_model import build_model

        return build_model(self.contents)

    def check(self, draws: int = 1000, random_state: RandomState = 0) -> Agreement:
        """Compare the heaviest model's approximate posterior with NUTS on `to_pymc`.

        Parameters
        ----------
        draws : int, default 1000
            The number of draws in each chain.
        random_state : int or numpy.random.Generator, default 0
            The source of random numbers.

        Returns
        -------
        Agreement
            Its `verdict` is "agrees", "differs" or "inconclusive".

        Examples
        --------
        >>> t = np.linspace(0, 10, 300)
        >>> model = pmf.fit_conditional(np.random.default_rng(0).normal(t), t)
        >>> model.check().verdict  # doctest: +SKIP
        'agrees'
        """
        self._require_current_format("check")
        self._get_rows("check")
        from pmfield.regression.engine.check import check

        return check(self.contents, draws, random_state)

    def _to_record(self, include_rows: bool = True) -> storage.Record:
        return self._encode_numbers(include_rows) | self._encode_levels(
            serialize_labels
        )

    def _encode_numbers(self, include_rows: bool) -> storage.Record:
        contents = self.contents
        if not include_rows:
            self._require_current_format("include_rows=False")
            inference = _remove_small_own_fits(contents)
            tie_model = inference.tie_model._replace(
                values=np.empty(0), cells=np.empty((2, 0))
            )
            inference = inference._replace(tie_model=tie_model)
            contents = contents._replace(inference=inference, rows=None)
        if self._has_format_4:
            record = contents.inference.distribution.to_record()
            return {key: value for key, value in record.items() if key != "labels"}
        return encode_contents(contents)

    def _encode_levels(self, encode: Callable[[Any], Any]) -> storage.Record:
        levels = [covariate.levels for covariate in self.contents.covariates.items]
        if self._has_format_4:
            return {"labels": encode(levels[0])}
        return {"levels": {f"column_{k}": encode(v) for k, v in enumerate(levels)}}

    @property
    def _has_format_4(self) -> bool:
        return isinstance(self.contents.inference.distribution, Format4Distribution)

    def _require_current_format(self, subject: str) -> None:
        if self._has_format_4:
            raise ValueError(f"{subject} {REFIT_ADVICE}")

    def _get_rows(self, subject: str) -> RowBlock:
        if self.contents.rows is None:
            raise ValueError(
                f"{subject} needs the rows, but this result was saved with "
                "include_rows=False."
            )
        return self.contents.rows

    def _describe(self, title: str, heading: str) -> str:
        items = sorted(self.contents.relations.items(), key=lambda item: -item[1])
        likely = ", ".join(f"{name} ({p:.0%})" for name, p in items if p > 0.01)
        return "\n  ".join([title, f"{heading}: {likely}.", *self.notes])

    def _decode(self, answer: Any, name: object = "quantile") -> Any:
        """Convert the answer of this name to dates or durations, if y holds those."""
        encoding = get_answer_encoding(name, self.contents.time_encoding)
        return decode_times(answer, encoding)

    def _encode_value(self, value: Any, parameter: str) -> float:
        """Convert one value of y to a number. None is -inf."""
        if value is None:
            return -np.inf
        encoded = as_floats(
            self.contents.time_encoding.encode(value, parameter), parameter
        )
        if encoded.ndim or np.isnan(encoded):
            raise ValueError(f"{parameter} must be one value of y, not {value!r}.")
        return float(encoded)

    def _build_query(self, summary: Summary, horizon: Any, given: float) -> Query:
        check_summary(summary)
        if summary not in SURVIVAL_SUMMARIES:
            return Query(summary)
        if horizon is None:
            times = compute_midpoints(self._get_rows("The default horizon"))
            end = float(np.nanquantile(times, _DEFAULT_HORIZON_LEVEL))
        else:
            end = self._encode_value(horizon, "horizon")
        if not max(given, self.contents.support.lower) < end < np.inf:
            raise ValueError(
                f"horizon must be finite, and exceed given and the lower bound, not "
                f"{self.contents.time_encoding.format_value(end)}."
            )
        return Query(summary, end)

    def _compare(self, first: Fit, second: Fit, query: Query) -> Estimate:
        """Return the difference in a summary or, for hazards, their ratio."""
        (minuend,), (subtrahend,) = (
            estimate_summaries(f, [query]) for f in (first, second)
        )
        if not (first.contents.is_extrapolated or second.contents.is_extrapolated):
            distribution = self.contents.inference.distribution
            is_null = distribution.find_null_draws(len(minuend.draws))
            minuend = equalize_null_draws(minuend, subtrahend, is_null)
        contrast = minuend / subtrahend if query.is_ratio else minuend - subtrahend
        encoding = get_answer_encoding(query.answer_name, self.contents.time_encoding)
        return decode_times(contrast, encoding.difference_encoding)


def _remove_small_own_fits(contents: Contents) -> Inference:
    """Use the shared models for each group whose own fit would reveal its rows."""
    from pmfield.regression.engine.groups import GroupDistribution

    inference, distribution = contents.inference, contents.inference.distribution
    if not isinstance(distribution, GroupDistribution):
        return inference
    own_fits, labels = distribution.own_fits, contents.covariates.items[0].levels
    small = sorted(level for level, own in own_fits.items() if own.fit.size < MIN_SIZE)
    if not small:
        return inference
    if excluded := [labels[k] for k in small if k in inference.excluded_levels]:
        raise ValueError(
            f"include_rows=False cannot save the groups {excluded}: the shared models "
            f"exclude them, and an own fit of a size under {MIN_SIZE} reveals its "
            "rows. Merge or drop these groups and refit, or pass include_rows=True."
        )
    note = (
        f"The groups {[labels[k] for k in small]} are saved with the shared models' "
        f"estimate, because an own fit of a size under {MIN_SIZE} reveals its rows."
    )
    warnings.warn(note, stacklevel=5)
    unrelated = inference.unrelated_probabilities.copy()
    unrelated[small] = 0.0
    kept = {level: own for level, own in own_fits.items() if level not in small}
    return inference._replace(
        distribution=replace(distribution, own_fits=kept)
        if kept
        else distribution.shared,
        unrelated_probabilities=unrelated,
        notes=(*inference.notes, note),
    )


def decode_record(record: storage.Record) -> Contents:
    return (
        decode_contents(record) if "distribution" in record else decode_format_4(record)
    )
