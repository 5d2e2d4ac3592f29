"""Power laws through averaged runs, beside the published and predicted ones."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from comparisons.paper import theory

Curve = tuple[float, float, float]  # eta_a, ell_a, ell

# The captions of Figs. 2 to 4, by (eta_a, ell_a, ell): the prefactor, its error, the
# exponent and its error. Two errors are printed as 0.09, probably for 0.009.
PUBLISHED: dict[Curve, tuple[float, float, float, float]] = {
    (1, 0.4, 0.4): (0.54, 0.07, -0.483, 0.014),
    (1, 0.2, 0.2): (0.83, 0.08, -0.493, 0.009),
    (1, 0.05, 0.05): (1.64, 0.16, -0.507, 0.009),
    (1, 0.4, 0.2): (0.56, 0.08, -0.477, 0.015),
    (1, 0.05, 0.2): (1.90, 0.16, -0.502, 0.008),
    (2, 0.1, 0.2): (0.40, 0.05, -0.493, 0.013),
    (0.8, 0.1, 0.2): (1.06, 0.08, -0.355, 0.008),
}
CURVES: dict[int, list[Curve]] = {
    2: [(1, 0.4, 0.4), (1, 0.2, 0.2), (1, 0.05, 0.05)],
    3: [(1, 0.4, 0.2), (1, 0.2, 0.2), (1, 0.05, 0.2)],
    4: [(2, 0.1, 0.2), (1, 0.2, 0.2), (0.8, 0.1, 0.2), (0.6, 0.1, 0.2), (0, 0.1, 0.1)],
}
# The smallest N in the fits of the learning curves, and of scale selection.
MIN_LEARNING_SIZE = 1000
MIN_SCALING_SIZE = 10_000


class PowerLaw(NamedTuple):
    prefactor: float
    prefactor_error: float
    exponent: float
    exponent_error: float

    def evaluate(self, size: float) -> float:
        return self.prefactor * size**self.exponent


def fit_power_law(
    rows: pd.DataFrame, column: str, average: Callable[..., Any] = np.mean
) -> PowerLaw:
    """Fit a straight line to the log of the average over runs, against log N.

    The errors come from resampling whole runs, whose sample sizes share data.
    """
    runs = rows.pivot(index="run", columns="N", values=column)
    resamples = np.random.default_rng(0).integers(len(runs), size=(1000, len(runs)))
    resamples[0] = np.arange(len(runs))
    curves = np.log(average(runs.to_numpy()[resamples], axis=1))
    design = np.vander(np.log(runs.columns.to_numpy(float)), 2)
    with np.errstate(invalid="ignore"):
        slope, intercept = np.linalg.pinv(design) @ curves.T
        scale = np.exp(intercept)
        return PowerLaw(scale[0], scale[1:].std(), slope[0], slope[1:].std())


def select_curve(runs: pd.DataFrame, curve: Curve) -> pd.DataFrame:
    return runs[(runs[["eta_a", "ell_a", "ell"]] == curve).all(axis=1)]


def tabulate_learning_curves(
    runs: pd.DataFrame, min_size: int, cutoff: int
) -> pd.DataFrame:
    """Our fits to Figs. 2 to 4, from N = ``min_size``, beside the published ones."""
    table = []
    figures = {c: figure for figure, curves in reversed(CURVES.items()) for c in curves}
    for curve in dict.fromkeys(c for curves in CURVES.values() for c in curves):
        rows = select_curve(runs[min_size <= runs.N], curve)
        fitted = fit_power_law(rows, "loss")
        target = theory.compute_mode_variances(curve[0], curve[1], cutoff)
        linear = theory.fit_exponent(
            theory.compute_expected_loss, rows.N.unique(), target, curve[2]
        )
        published = PowerLaw(*PUBLISHED.get(curve, [np.nan] * 4))
        z_scores = np.subtract(fitted[::2], published[::2]) / np.hypot(
            fitted[1::2], published[1::2]
        )
        table.append(
            {"fig": figures[curve]}
            | dict(zip(["eta_a", "ell_a", "ell"], curve, strict=True))
            | dict(zip(["a", "a_se", "b", "b_se"], fitted, strict=True))
            | {"linear_b": linear if curve[0] else np.nan}  # White noise is not flat.
            | {"paper_a": published.prefactor, "paper_b": published.exponent}
            | {"over_paper_at_1e4": fitted.evaluate(1e4) / published.evaluate(1e4)}
            | {"a_gap_in_se": z_scores[0], "b_gap_in_se": z_scores[1]}
        )
    return pd.DataFrame(table)


def predict_ell_exponent(eta_a: float) -> float:
    """Eq. 11 below 1.5, and N^(1/3) from there on."""
    return 1 - 1 / min(eta_a, 1.5)


def tabulate_scaling(runs: pd.DataFrame, cutoff: int) -> pd.DataFrame:
    """The exponents of ℓ* and of the loss in Figs. 5 and 6, beside the predictions."""
    table = []
    for eta_a, rows in runs.groupby("eta_a"):
        # The median, because ℓ* is infinite in some runs.
        ell = fit_power_law(rows, "ell_star", np.median)
        loss = fit_power_law(rows, "loss")
        last = rows[rows.N.max() == rows.N]
        target = theory.compute_mode_variances(eta_a, rows.ell_a.iloc[0], cutoff)
        table.append(
            {
                "eta_a": eta_a,
                "ell_exponent": ell.exponent,
                "ell_se": ell.exponent_error,
                "ell_predicted": predict_ell_exponent(eta_a),
                "ell_linear": theory.fit_exponent(
                    theory.compute_expected_ell, rows.N.unique(), target
                ),
                "last_ell": last.ell_star.median(),
                "loss_exponent": loss.exponent,
                "loss_se": loss.exponent_error,
                "loss_predicted": 1 / (2 * min(eta_a, 1.5)) - 1,
                "loss_linear": theory.fit_exponent(
                    theory.compute_selected_loss, rows.N.unique(), target
                ),
                "fixed_exponent": fit_power_law(rows, "fixed_loss").exponent,
                "last_gain": last.fixed_loss.mean() / last.loss.mean(),
            }
        )
    return pd.DataFrame(table)


def tabulate_infinite_ell(runs: pd.DataFrame) -> pd.DataFrame:
    """The fraction of runs with no finite ℓ*, for each exponent and sample size."""
    fractions = np.isinf(runs.ell_star).groupby([runs.eta_a, runs.N]).mean()
    return fractions.unstack().add_prefix("N=").reset_index()


def tabulate_monotonicity(runs: pd.DataFrame) -> pd.DataFrame:
    """Whether the loss falls at every step in N: on average, and in single runs."""
    table = []
    for curve in CURVES[4]:
        loss = select_curve(runs, curve).pivot(index="run", columns="N", values="loss")
        table.append(
            {
                "eta_a": curve[0],
                "on_average": loss.mean().is_monotonic_decreasing,
                "fraction_of_runs": (np.diff(loss) < 0).all(axis=1).mean(),
            }
        )
    return pd.DataFrame(table)
