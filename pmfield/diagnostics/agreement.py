"""Run NUTS on a model, and judge an approximate posterior against the chain."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import nutpie
import pymc as pm
import xarray as xr
from arviz_stats.base import array_stats
from numpy.typing import ArrayLike
from nutpie.sample import CompiledModel

from pmfield.diagnostics.calibration import CalibrationEffect
from pmfield.kernels.compile import Array
from pmfield.progress import report_progress
from pmfield.pymc import guide_data
from pmfield.validation import RandomState, as_probability

CHAIN_COUNT = 4
# The limits recommended by Vehtari et al. (2021), and a fraction of divergent draws.
MAX_RHAT = 1.01
MIN_ESS = 400
MAX_DIVERGENT = 0.001
# Each attempt's target acceptance rate, and the factor on its number of draws.
ATTEMPTS = ((0.85, 1), (0.97, 2), (0.995, 4))
# Past this many gradients a draw, smaller steps would take minutes and seldom help.
MAX_RETRY_STEPS = 50
BATCH_COUNT = (
    5 * CHAIN_COUNT
)  # For the Monte Carlo error, by the method of batch means.
_SIMULATION_COUNT = 1000
NOISE_QUANTILE = 0.99
ELL_PROBABILITIES = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
# Differences that would not change a conclusion. See `Difference` for the units.
TOLERANCES = {"density": 0.1, "band": 0.2, "ell": 0.05}

Verdict = Literal["agrees", "differs", "inconclusive"]


@dataclass(frozen=True)
class Diagnostics:
    """ArviZ's diagnostics, each at its worst over ell and the cells.

    Attributes
    ----------
    rhat, ess_bulk, ess_tail : float
        The rank-normalised R-hat, and the bulk and tail effective sample sizes.
    divergences, draws : int
        Their totals over the chains.
    """

    rhat: float
    ess_bulk: float
    ess_tail: float
    divergences: int
    draws: int

    @property
    def failures(self) -> list[str]:
        """Why the chain cannot be used. Empty if it can."""
        passes = {
            f"R-hat is {self.rhat:.3f}": self.rhat <= MAX_RHAT,
            f"bulk ESS is {self.ess_bulk:.0f}": self.ess_bulk >= MIN_ESS,
            f"tail ESS is {self.ess_tail:.0f}": self.ess_tail >= MIN_ESS,
            f"{self.divergences} of {self.draws} draws diverged": (
                self.divergences < MAX_DIVERGENT * self.draws
            ),
        }
        return [reason for reason, passed in passes.items() if not passed]

    def __str__(self) -> str:
        return (
            f"R-hat {self.rhat:.3f}, bulk ESS {self.ess_bulk:.0f}, tail ESS "
            f"{self.ess_tail:.0f}, {self.divergences} divergences in {self.draws} draws"
        )


@dataclass(frozen=True)
class Difference:
    """How far an approximation is from the chain.

    Parameters
    ----------
    distance : float
        For a density or the ends of a band, the summed absolute difference of the
        cells' masses over their summed posterior standard deviations. For ell, the
        largest error in the probability below one of five quantiles.
    error : float
        The mean distance of an exact answer, due to Monte Carlo error.
    noise_limit : float
        The 99% quantile of the distance of an exact answer.
    tolerance : float
        The largest distance that would not change a conclusion.

    Examples
    --------
    >>> difference = pmf.Difference(0.05, error=0.01, noise_limit=0.02, tolerance=0.1)
    >>> difference.resolved, difference.acceptable
    (True, True)
    """

    distance: float
    error: float
    noise_limit: float
    tolerance: float

    @property
    def resolved(self) -> bool:
        """Whether Monte Carlo error is too small to explain the distance."""
        return not self.distance <= self.noise_limit

    @property
    def acceptable(self) -> bool:
        """False if the distance is over the tolerance, allowing for that error."""
        return bool(self.distance <= np.hypot(self.tolerance, self.noise_limit))


@dataclass(frozen=True, repr=False)
class Agreement:
    """A verdict on an approximation, from `Fit.check` or `NutsDraws.judge`.

    Attributes
    ----------
    verdict : {"agrees", "differs", "inconclusive"}
        It is inconclusive if the chain failed its diagnostics.
    diagnostics : Diagnostics
        Those of the chain.
    differences : mapping of str to Difference
        For "density", "band" and "ell", where judged. It is empty if the chain failed.
    calibration : CalibrationEffect or None
        How far the distribution that users get is from the model's posterior. That is
        deliberate, and does not affect the verdict.
    """

    diagnostics: Diagnostics
    differences: Mapping[str, Difference]
    calibration: CalibrationEffect | None = None

    @property
    def verdict(self) -> Verdict:
        if self.diagnostics.failures:
            return "inconclusive"
        agrees = all(difference.acceptable for difference in self.differences.values())
        return "agrees" if agrees else "differs"

    def __repr__(self) -> str:
        if failures := self.diagnostics.failures:
            lines = [f"Inconclusive, because NUTS failed: {'; '.join(failures)}."]
        elif names := [
            k for k, difference in self.differences.items() if not difference.acceptable
        ]:
            lines = [f"The approximation differs from NUTS in: {', '.join(names)}."]
        else:
            lines = ["The approximation agrees with NUTS."]
        for name, difference in self.differences.items():
            unit = "in probability" if name == "ell" else "posterior sd"
            lines.append(
                f"  {name}: off by {difference.distance:.3f} {unit} "
                f"(Monte Carlo error {difference.error:.3f}, "
                f"tolerance {difference.tolerance:g})"
            )
        lines.append(f"  NUTS: {self.diagnostics}")
        if self.calibration is not None:
            lines.append(f"After calibration, {self.calibration}.")
        return "\n".join(lines)


@dataclass(frozen=True, eq=False, repr=False)
class NutsDraws:
    """A finished run of NUTS, from `NutsReference.sample`.

    Parameters
    ----------
    trace : xarray.DataTree
        The sampler's output, with its "sample_stats".
    mass : ndarray of shape (chain, draw, cell)
        The probability of each cell.
    ell : ndarray of shape (chain, draw), or None
        The smoothness scale, unless it was fixed.
    seconds : float
        The wall time of sampling.

    Examples
    --------
    >>> import xarray as xr
    >>> mass = np.random.default_rng(0).dirichlet([20, 30, 50], size=(4, 1000))
    >>> diverging = xr.DataArray(np.zeros((4, 1000), bool), dims=("chain", "draw"))
    >>> trace = xr.DataTree.from_dict({"sample_stats/diverging": diverging})
    >>> chain = pmf.NutsDraws(trace, mass, ell=None)
    >>> chain.judge(mass=[0.2, 0.3, 0.5]).verdict
    'agrees'
    >>> chain.judge(mass=[0.3, 0.2, 0.5]).verdict
    'differs'
    """

    trace: xr.DataTree
    mass: Array
    ell: Array | None
    seconds: float = 0.0

    @cached_property
    def diagnostics(self) -> Diagnostics:
        """The chain's worst R-hat and effective sample sizes, and its divergences."""
        series = np.moveaxis(self.mass, -1, 0)
        # A mass that always underflows, or always rounds to 1, has no diagnostics.
        is_varying = series.min(axis=(1, 2)) != series.max(axis=(1, 2))
        series = series[is_varying] if is_varying.any() else series
        if self.ell is not None and np.ptp(self.ell) != 0:
            series = np.concatenate([series, self.ell[None]])
        diverging = self.trace["sample_stats"]["diverging"]
        with np.errstate(invalid="ignore", divide="ignore"):
            return Diagnostics(
                float(array_stats.rhat(series).max()),
                float(array_stats.ess(series, method="bulk").min()),
                float(array_stats.ess(series, method="tail", prob=(0.05, 0.95)).min()),
                int(diverging.sum()),
                diverging.size,
            )

    @cached_property
    def spread(self) -> float:
        """The sum over the cells of the posterior standard deviation of their mass."""
        return float(self.mass.std(axis=(0, 1)).sum())

    def judge(
        self,
        mass: ArrayLike | None = None,
        band: ArrayLike | None = None,
        ell_quantile: Callable[[Array], ArrayLike] | None = None,
        prob: float = 0.9,
        mass_draws: ArrayLike | None = None,
    ) -> Agreement:
        """Compare an approximation with the chain, unless its diagnostics fail.

        Parameters
        ----------
        mass : array_like of shape (cell,), optional
            The posterior mean of each cell's mass.
        band : array_like of shape (2, cell), optional
            The lower and upper ends of the masses' central intervals.
        ell_quantile : callable, optional
            It maps probabilities to quantiles of ell.
        prob : float, default 0.9
            The probability within the band.
        mass_draws : array_like of shape (draw, cell), optional
            In place of `band`, the draws that it would be made from, so that their own
            Monte Carlo error is counted.

        Returns
        -------
        Agreement
            It has a `Difference` for each quantity that was given.
        """
        if all(
            approximation is None
            for approximation in (mass, band, ell_quantile, mass_draws)
        ):
            raise ValueError("Nothing to judge: give mass, a band or ell_quantile.")
        if band is not None and mass_draws is not None:
            raise ValueError("Give band or mass_draws, not both.")
        prob = as_probability(prob)
        if self.diagnostics.failures:
            return Agreement(self.diagnostics, {})

        def compute_distance_in_sd(difference: Array) -> Array:
            return np.abs(difference).sum(axis=-1).mean(axis=-1) / self.spread

        def compute_band(masses: Array) -> Array:
            return np.quantile(masses, [(1 - prob) / 2, (1 + prob) / 2], axis=0)

        distances = {}
        if mass is not None:
            distances["density"] = _compare(
                np.atleast_2d(mass),
                self.mass,
                lambda m: m.mean(axis=0)[None],
                compute_distance_in_sd,
            )
        if band is not None:
            distances["band"] = _compare(
                band, self.mass, compute_band, compute_distance_in_sd
            )
        if mass_draws is not None:
            rows = np.asarray(mass_draws, float)
            if rows.ndim != 2 or len(rows) < BATCH_COUNT:
                raise ValueError(
                    f"mass_draws needs {BATCH_COUNT} rows or more, not {rows.shape}."
                )
            band_noise = _simulate_errors(rows, compute_band, seed=1)
            distances["band"] = _compare(
                compute_band(rows),
                self.mass,
                compute_band,
                compute_distance_in_sd,
                band_noise,
            )
        if ell_quantile is not None:
            if self.ell is None:
                raise ValueError("ell_quantile was given, but ell was not sampled.")
            is_below = self.ell[..., None] <= np.asarray(
                ell_quantile(ELL_PROBABILITIES)
            )
            distances["ell"] = _compare(
                ELL_PROBABILITIES,
                is_below,
                lambda b: b.mean(axis=0),
                lambda g: abs(g).max(-1),
            )
        differences = {k: Difference(*v, TOLERANCES[k]) for k, v in distances.items()}
        return Agreement(self.diagnostics, differences)


class NutsReference:
    """A PyMC model, compiled once, whose NUTS draws judge an approximation.

    Parameters
    ----------
    model : pymc.Model or nutpie's CompiledModel
        A compiled model is used as it is.
    mass : str, default "mass"
        The variable that holds the probability of each cell. Cells may be unequal.
    ell : str or None, default "ell"
        The variable that holds the smoothness scale, or None if that is fixed.

    Examples
    --------
    >>> chain = pmf.NutsReference(model).sample(random_state=0)  # doctest: +SKIP
    >>> chain.judge(mass=mean, band=(lower, upper)).verdict  # doctest: +SKIP
    'agrees'
    """

    def __init__(
        self,
        model: pm.Model | CompiledModel,
        mass: str = "mass",
        ell: str | None = "ell",
    ) -> None:
        self._model = model
        self._mass = mass
        self._ell = ell
        if not isinstance(model, CompiledModel):
            names = [name for name in (mass, ell) if name is not None]
            if missing := [name for name in names if name not in model.named_vars]:
                raise ValueError(f"The model has no variable named {missing}.")
            model = nutpie.compile_pymc_model(model)
        self._compiled = model

    def sample(
        self,
        draws: int = 1000,
        random_state: RandomState = None,
        *,
        data: Mapping[str, ArrayLike] | None = None,
        attempts: int = len(ATTEMPTS),
        **options: Any,
    ) -> NutsDraws:
        """Run four chains, and again with smaller steps and more draws if they fail.

        Parameters
        ----------
        draws : int, default 1000
            The draws of each chain in the first attempt.
        random_state : int or numpy.random.Generator, optional
            The seed.
        data : mapping of str to array_like, optional
            New values of the model's `pm.Data`. They need no new compilation.
        attempts : int, default 3
            The largest number of runs.
        **options
            Passed to `nutpie.sample`.

        Returns
        -------
        NutsDraws
            The last run. Its `seconds` includes every attempt.
        """
        if draws < BATCH_COUNT or attempts < 1:
            raise ValueError(
                f"Need at least {BATCH_COUNT} draws and 1 attempt, "
                f"not {draws} and {attempts}."
            )
        if data:
            if isinstance(self._model, pm.Model):
                pm.set_data(dict(data), model=self._model)
                data = {**data, **guide_data(self._model)}
            self._compiled = self._compiled.with_data(**data)
        rng = np.random.default_rng(random_state)
        seconds = 0.0
        for target_accept, factor in ATTEMPTS[:attempts]:
            settings = {"tune": 500, "progress_bar": False, "save_warmup": False}
            start = time.perf_counter()
            trace = _run_chains(
                self._compiled,
                draws=draws * factor,
                seed=int(rng.integers(2**63)),
                **settings | {"target_accept": target_accept} | options,
            )
            seconds += time.perf_counter() - start
            posterior = trace["posterior"]
            ell = None if self._ell is None else posterior[self._ell].to_numpy()
            run = NutsDraws(trace, posterior[self._mass].to_numpy(), ell, seconds)
            steps = trace["sample_stats"]["n_steps"].mean()
            if not run.diagnostics.failures or steps > MAX_RETRY_STEPS:
                break
        return run


def _run_chains(model: CompiledModel, **settings: Any) -> xr.DataTree:
    """Run nutpie, with a progress bar if it is slow, until it ends or Ctrl-C."""
    total = CHAIN_COUNT * (settings["draws"] + settings["tune"])
    with report_progress("NUTS", total) as set_completed_count:

        def count_draws(chains: Any) -> None:
            set_completed_count(sum(chain.finished_draws for chain in chains))

        if not settings["progress_bar"]:
            settings.setdefault("progress_callback", count_draws)
        # Blocking would return half a run on Ctrl-C.
        sampler = nutpie.sample(model, chains=CHAIN_COUNT, blocking=False, **settings)
        try:
            return sampler.wait()
        except KeyboardInterrupt:
            sampler.cancel()
            raise


def _compare(
    approximation: ArrayLike,
    draws: np.ndarray,
    statistic: Callable[[Any], Array],
    norm: Callable[[Array], Array],
    approximation_noise: Array | float = 0.0,
) -> tuple[float, float, float]:
    """Return an approximation's distance from a statistic, and its error and limit."""
    pooled = draws.reshape(-1, *draws.shape[2:])
    estimate = statistic(pooled)
    approximation = np.asarray(approximation, float)
    if approximation.shape != estimate.shape:
        raise ValueError(
            f"Expected the shape {estimate.shape}, got {approximation.shape}."
        )
    noise = norm(_simulate_errors(pooled, statistic, seed=0) + approximation_noise)
    limit = np.quantile(noise, NOISE_QUANTILE)
    return float(norm(approximation - estimate)), float(noise.mean()), float(limit)


def _simulate_errors(
    rows: np.ndarray, statistic: Callable[[Any], Array], seed: int
) -> Array:
    """Simulate the Monte Carlo error in a statistic of successive draws.

    The deviations of batches of draws have the correlations along the chain and between
    cells, so random sums of them are distributed like the error of the whole run.
    """
    batches = np.array(
        [statistic(batch) for batch in np.array_split(rows, BATCH_COUNT)]
    )
    rng = np.random.default_rng(seed)
    # Student's t, because the variance between batches is itself an estimate.
    scale = np.sqrt(
        BATCH_COUNT * rng.chisquare(BATCH_COUNT - 1, (_SIMULATION_COUNT, 1))
    )
    multipliers = rng.standard_normal((_SIMULATION_COUNT, BATCH_COUNT)) / scale
    return np.tensordot(multipliers, batches - batches.mean(axis=0), 1)
