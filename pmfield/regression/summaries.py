"""The posterior of a summary of a `Fit`, and whether the data identify it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pmfield.core.density import Density
from pmfield.core.estimate import Estimate
from pmfield.kernels.compile import Array
from pmfield.regression import draws as batch
from pmfield.results import extrapolation
from pmfield.results.fit import Fit

type Summary = str | Callable[[Density], ArrayLike]

HAZARD_RATIO = "hazard ratio"
SURVIVAL_SUMMARIES = ("restricted mean", "survival", HAZARD_RATIO)
SUMMARY_NAMES = ("mean", "sd", "median", *SURVIVAL_SUMMARIES)
# Beyond follow-up only the prior limits a draw, so a few can dominate the posterior
# mean. This fraction of the draws is clipped at each end.
_WINSORIZED_FRACTION = 0.01
# In posterior sds. A function that moves less does not rest on the unidentified range.
_MAX_SENSITIVITY = 0.02
_MIN_SURVIVAL = 1e-12


class Query(NamedTuple):
    summary: Summary
    horizon: float = np.inf  # For SURVIVAL_SUMMARIES.

    @property
    def is_ratio(self) -> bool:
        return self.summary == HAZARD_RATIO

    @property
    def answer_name(self) -> object:
        """The name by which `get_answer_encoding` knows the summary's unit."""
        return "mean" if self.summary == "restricted mean" else self.summary


def check_summary(summary: Any) -> None:
    if not (
        callable(summary) or (isinstance(summary, str) and summary in SUMMARY_NAMES)
    ):
        raise ValueError(
            f"summary must be a function of a Density or one of {list(SUMMARY_NAMES)}, "
            f"not {summary!r}."
        )


def name_summaries(summaries: Any) -> dict[str, Summary]:
    """Return one summary, an iterable or a mapping of them, by distinct names."""
    if isinstance(summaries, Mapping):
        return dict(summaries)
    is_iterable = isinstance(summaries, Iterable) and not isinstance(summaries, str)
    named: dict[str, Summary] = {}
    for k, summary in enumerate(summaries if is_iterable else [summaries]):
        name = summary if isinstance(summary, str) else getattr(summary, "__name__", "")
        is_usable = name not in named and (name.isidentifier() or name is summary)
        named[name if is_usable else f"summary {k + 1}"] = summary
    return named


def estimate_summaries(fit: Fit, queries: Sequence[Query]) -> list[Estimate]:
    """Estimate each summary. That of a hazard ratio is the cumulative hazard."""
    draws, contents = fit.summary_draws, fit.contents
    moments: dict[float, tuple[Array, Array]] = {}  # The mean and the sd share a pass.
    estimates = []
    for summary, horizon in queries:
        if callable(summary):
            estimate = fit.summary(summary)
            if _depends_on_unidentified_range(fit, summary, estimate):
                estimate = replace(estimate, extrapolated=True)
            estimates.append(estimate)
            continue
        if summary == "median":
            estimate = estimate_quantiles(fit, np.array(0.5))
        elif summary in ("survival", HAZARD_RATIO):
            values = 1 - batch.compute_cdfs(draws, np.array([horizon]))[:, 0]
            if summary == HAZARD_RATIO:
                values = -np.log(values.clip(_MIN_SURVIVAL, 1 - _MIN_SURVIVAL))
            estimate = Estimate(values, None, _is_unidentified_up_to(fit, horizon))
        else:
            if horizon not in moments:
                moments[horizon] = batch.compute_moments(draws, horizon)
            values = moments[horizon][summary == "sd"]
            estimate = Estimate(values, None, _is_unidentified_up_to(fit, horizon))
        if estimate.extrapolated and not contents.is_extrapolated:
            limits = estimate.interval(1 - 2 * _WINSORIZED_FRACTION)
            estimate = replace(estimate, draws=estimate.draws.clip(*limits))
        estimates.append(estimate)
    return estimates


def estimate_quantiles(fit: Fit, q: Array) -> Estimate:
    draws = fit.summary_draws
    values = batch.compute_quantiles(draws, q.ravel()).reshape(len(draws), *q.shape)
    ends = Estimate(values).interval()
    return Estimate(
        values, None, extrapolation.has_unidentified_points(fit.contents, *ends)
    )


def _is_unidentified_up_to(fit: Fit, horizon: float) -> bool:
    """Whether the data fail to identify the distribution anywhere below `horizon`."""
    return extrapolation.has_unidentified_mass(
        fit.contents, include_upper=horizon > fit.identified[1]
    )


def _depends_on_unidentified_range(
    fit: Fit, function: Callable[[Density], ArrayLike], estimate: Estimate
) -> bool:
    """Halve the distance of the unidentified mass, and test if `function` moves."""
    lower, upper = ends = np.clip(fit.identified, *fit.knots[[0, -1]])
    if fit.identified == fit.support() or not lower < upper:
        return False
    knots = np.union1d(fit.knots, ends)
    logs = np.interp(knots, fit.knots, fit.logs)
    below, above = knots <= lower, knots >= upper
    inside = (knots >= lower) & (knots <= upper)
    moved = Density(
        np.r_[(knots[below] + lower) / 2, knots[inside], (knots[above] + upper) / 2],
        np.r_[logs[below] + np.log(2), logs[inside], logs[above] + np.log(2)],
        fit.tails / 2,
        atoms=fit.atoms,
        quantizer=fit.quantizer,
    )
    original = Density(knots, logs, fit.tails, False, fit.atoms, fit.quantizer)
    change = np.abs(np.subtract(function(moved), function(original), dtype=float))
    spread = np.ptp(estimate.interval(0.68), axis=0) / 2
    return bool(
        np.any(change > _MAX_SENSITIVITY * spread + 1e-9 * abs(estimate.median))
    )


def equalize_null_draws(
    estimate: Estimate, reference: Estimate, is_null: NDArray[np.bool_]
) -> Estimate:
    """Remove the error of discretisation from draws in which nothing has an effect."""
    draws = estimate.draws.copy()
    draws[is_null] = reference.draws[is_null]
    return replace(estimate, draws=draws)
