"""What every comparison of the backend with NUTS reports."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.base import array_stats
from scipy.special import ndtri

from pmfield.core.prior import compute_log_hyperprior
from pmfield.diagnostics.agreement import (
    ELL_PROBABILITIES,
    NOISE_QUANTILE,
    Difference,
    NutsDraws,
    Verdict,
)
from pmfield.diagnostics.peak import EvidenceCurves, implied_evidence
from pmfield.kernels.compile import Array

BAND_PROBABILITIES = np.array([0.05, 0.95])
_PEAK_TOLERANCE = 0.1  # Nats of evidence.
_COLUMNS = ["approximation", "distance", "mc_error", "tolerance", "unit", "outcome"]


def compute_lognormal_band(log_masses: Array, variances: Array) -> Array:
    """Return the one-loop band of the masses, (2, cells). No mass exceeds 1."""
    deviations = np.outer(ndtri(BAND_PROBABILITIES), np.sqrt(variances))
    return np.exp(np.minimum(log_masses + deviations, 0.0))


class Comparison(ABC):
    """A subclass names its answers in `UNITS`. The verdict rests on the `REQUIRED`."""

    UNITS: ClassVar[dict[str, str]]
    REQUIRED: ClassVar[tuple[str, ...]]
    OUTCOMES: ClassVar[tuple[str, ...]] = ("within MC error", "within tolerance", "off")
    chain: NutsDraws

    @property
    def trace(self) -> xr.DataTree:
        """The chain, for ArviZ."""
        return self.chain.trace

    @property
    def verdict(self) -> Verdict:
        """One of "agrees", "differs" or, if the chain failed, "inconclusive"."""
        if self.chain.diagnostics.failures:
            return "inconclusive"
        return "differs" if self.beyond_tolerance else "agrees"

    @property
    def beyond_tolerance(self) -> list[str]:
        """The `REQUIRED` answers that are beyond their tolerance."""
        failing = self.distances.approximation[self.distances.outcome == "off"]
        return [name for name in failing if name in self.REQUIRED]

    @cached_property
    def distances(self) -> pd.DataFrame:
        """A row for each answer, with its Monte Carlo error. Empty with no chain."""
        if self.chain.diagnostics.failures:
            return pd.DataFrame(columns=_COLUMNS)
        differences = self._compute_differences()
        rows = [
            (
                name,
                difference.distance,
                difference.error,
                difference.tolerance,
                unit,
                self._classify(difference),
            )
            for (name, unit), difference in zip(
                self.UNITS.items(), differences, strict=True
            )
        ]
        return pd.DataFrame(rows, columns=_COLUMNS)

    @cached_property
    def ells(self) -> pd.DataFrame:
        """Quantiles of ell and the peak of its evidence, in the units of the data."""
        rows: list[dict[str, Any]] = [
            {
                "ell": f"{probability:.0%} quantile",
                **{
                    name: float(scan.quantile(probability))
                    for name, scan in self._scans.items()
                },
                "NUTS": np.quantile(self._ell, probability),
                "mc_error": float(
                    array_stats.mcse(self._ell, method="quantile", prob=probability)
                ),
            }
            for probability in ELL_PROBABILITIES
        ]
        peaks = self._chain_evidence.peaks
        row = {
            "ell": "ell* (peak evidence)",
            "laplace": self._scans["laplace"].ell_star,
        }
        if np.isfinite(peaks[0]):
            row |= {"NUTS": peaks[0], "mc_error": np.nanstd(peaks[1:])}
        return pd.DataFrame([*rows, row])

    @property
    def summary(self) -> list[str]:
        """The verdict and its grounds, in sentences."""
        diagnostics = self.chain.diagnostics
        if diagnostics.failures:
            reasons = "; ".join(diagnostics.failures)
            return [
                f"Inconclusive. The chain is not used: {reasons}.",
                f"NUTS: {diagnostics}.",
            ]
        table = self.distances.set_index("approximation")
        variation = table[["distance", "mc_error"]] * self.chain.spread / 2
        failing = ", ".join(self.beyond_tolerance)
        return [
            f"The backend differs from NUTS in: {failing}."
            if failing
            else "The backend agrees with NUTS.",
            f"NUTS: {diagnostics}.",
            "Total variation from the NUTS mean: "
            f"Q_cl {variation.distance['Q_cl']:.4f}, "
            f"Q_est {variation.distance['Q_est']:.4f} "
            f"(Monte Carlo error {variation.mc_error['Q_cl']:.4f}).",
        ]

    def __repr__(self) -> str:
        tables = [] if self.distances.empty else [self.distances, self.ells]
        texts = [
            table.to_string(index=False, float_format="{:.3g}".format, na_rep="")
            for table in tables
        ]
        return "\n\n".join(["\n".join(self.summary), *texts])

    @property
    def _ell(self) -> Array:
        return np.asarray(self.chain.ell)

    @cached_property
    def _chain_evidence(self) -> EvidenceCurves:
        log_scale = np.log(self._ell / self._length)
        log_prior = compute_log_hyperprior(log_scale, self._cutoff) - log_scale
        return implied_evidence(self._ell, log_prior)

    @property
    def _cutoff(self) -> float:
        """That of the hyperprior."""
        return 0.0

    def _classify(self, difference: Difference) -> str:
        within_error, within_tolerance, beyond_tolerance = self.OUTCOMES
        if not difference.acceptable:
            return beyond_tolerance
        return within_tolerance if difference.resolved else within_error

    def _compute_peak_difference(self) -> Difference:
        loss, noise = self._chain_evidence.compute_loss(self._scans["laplace"].ell_star)
        return Difference(
            loss, noise.mean(), np.quantile(noise, NOISE_QUANTILE), _PEAK_TOLERANCE
        )

    @abstractmethod
    def _compute_differences(self) -> list[Difference]:
        """Return each answer's difference from the chain, in the order of `UNITS`."""

    @property
    @abstractmethod
    def _scans(self) -> dict[str, Any]:
        """The scans over ell, by their method."""

    @property
    @abstractmethod
    def _length(self) -> float:
        """L, which is the unit of the hyperprior."""
