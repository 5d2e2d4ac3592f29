"""`Fit.check`: judge a fit's approximation by NUTS, and measure its calibration."""

from collections import Counter
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from pmfield.diagnostics.agreement import ATTEMPTS, Agreement, NutsDraws
from pmfield.diagnostics.calibration import CalibrationEffect
from pmfield.diagnostics.fit_sampler import FitSampler, VarianceScan
from pmfield.inference.calibration import UNCALIBRATED
from pmfield.kernels.compile import Array
from pmfield.univariate.components import Component, stack_components
from pmfield.univariate.null_model import NullPosterior
from pmfield.univariate.posterior import FieldPosterior
from pmfield.validation import as_whole_number

_STRATUM_COUNT = 3  # Of the models' weights. NUTS samples one model from each.
_BAND_PROBABILITY = 0.9
_TAIL_PROBABILITY = (1 - _BAND_PROBABILITY) / 2
_DRAW_COUNT = 1000  # For a band that has no closed form.
# Two such bands from the same seed have correlated errors, so their ratio needs fewer.
_RATIO_DRAW_COUNT = 300


class _ModelRun(NamedTuple):
    """The result of NUTS on one of a fit's models."""

    scan: VarianceScan
    chain: NutsDraws
    # The fit's own cdf of the log variance, at each draw. It should be uniform.
    ranks: Array


def check(posterior: FieldPosterior, draws: int, rng: np.random.Generator) -> Agreement:
    """Return the verdict on the approximation, with the effect of the calibration."""
    draws = as_whole_number(draws, "draws", 100, 20_000)
    if isinstance(posterior, NullPosterior):  # Its parts have different likelihoods.
        posterior = posterior.get_heavier_part()
    agreement = _judge_approximation(posterior, draws, rng)
    return replace(agreement, calibration=measure_calibration(posterior, rng))


def measure_calibration(
    posterior: FieldPosterior, rng: np.random.Generator
) -> CalibrationEffect:
    """Compare the band and the weights that users get with those of the posterior."""
    seed = rng.integers(2**63)

    def compute_band(source: FieldPosterior) -> Array:
        score = NormalDist().inv_cdf(_TAIL_PROBABILITY) * source.band_score_factor
        tail = NormalDist().cdf(score)
        if (log_band := source.compute_log_band(tail)) is None:
            draws = source.draw(_RATIO_DRAW_COUNT, np.random.default_rng(seed))
            log_band = np.quantile(draws.logs, [tail, 1 - tail], axis=0)
        return np.exp(log_band)

    uncalibrated = replace(posterior, calibration=UNCALIBRATED, band_score_factor=1.0)
    return CalibrationEffect.from_posteriors(
        posterior.average,
        posterior.calibrated_average,
        compute_band(uncalibrated),
        compute_band(posterior),
        np.exp(posterior.mean_log_density) * posterior.grid.widths / posterior.unit,
    )


def _judge_approximation(
    posterior: FieldPosterior, draws: int, rng: np.random.Generator
) -> Agreement:
    """Choose models by stratified sampling, and judge their uncalibrated average.

    The weights between models are taken as given.
    """
    components = posterior.get_components(posterior.average)
    quantiles = (np.arange(_STRATUM_COUNT) + 0.5) / _STRATUM_COUNT
    indices = np.searchsorted(posterior.average.weights.cumsum(), quantiles)
    model_counts = Counter(components[index].model for index in indices)
    scans = [VarianceScan.from_model(posterior, model) for model in model_counts]
    weights = [count / _STRATUM_COUNT for count in model_counts.values()]
    sampler = FitSampler(posterior, draws)
    runs = []
    for scan, weight in zip(scans, weights, strict=True):
        runs.append(_sample_model(sampler, scan, weight, rng))
        if not runs[-1].ranks.size:
            return Agreement(runs[-1].chain.diagnostics, {})

    pooled = _pool_runs(runs, weights, rng)
    reweighted: list[Component] = []
    for run, weight in zip(runs, weights, strict=True):
        reweighted += run.scan.reweight_components(run.chain, weight)
    approximation = replace(
        posterior,
        components=stack_components(reweighted),
        uses_default_models=False,
        calibration=UNCALIBRATED,
    )
    cells = sampler.recorded_cells
    widths = posterior.grid.widths[cells]
    band = mass_draws = None
    if (log_band := approximation.compute_log_band(_TAIL_PROBABILITY)) is not None:
        band = np.exp(log_band[:, cells]) * widths
    else:
        mass_draws = approximation.draw(_DRAW_COUNT, rng).density[:, cells] * widths
    return pooled.judge(
        mass=approximation.curve.pdf(posterior.grid.centers[cells]) * widths,
        band=band,
        # The ranks are uniform, so their quantile function is the identity.
        ell_quantile=np.asarray if any(run.scan.is_free for run in runs) else None,
        prob=_BAND_PROBABILITY,
        mass_draws=mass_draws,
    )


def _sample_model(
    sampler: FitSampler, scan: VarianceScan, weight: float, rng: np.random.Generator
) -> _ModelRun:
    """Sample one model, with its prior variance free if possible.

    The `ranks` are empty if NUTS failed.
    """
    # With incomplete data NUTS can fail on a free variance, however small its steps.
    may_fail = scan.is_free and sampler.posterior.solver.likelihood.rows is not None
    attempts = 1 if may_fail else len(ATTEMPTS)
    chain, is_usable = sampler.sample(scan, weight, rng, attempts=attempts)
    if may_fail and not is_usable:
        scan = VarianceScan([scan.best_component])
        chain, is_usable = sampler.sample(scan, weight, rng)
    variance_chain = chain
    if scan.is_free and len(scan.model.precision) and is_usable:
        # The fit's band includes the uncertainty of the base, but its weights do not.
        variance_chain, is_usable = sampler.sample(scan, weight, rng, fix_base=True)
    if not is_usable:
        return _ModelRun(scan, variance_chain, np.empty(0))
    if not scan.is_free:
        return _ModelRun(scan, chain, rng.random(chain.mass.shape[:2]))
    ranks = scan.posterior.cdf(np.asarray(variance_chain.ell))
    return _ModelRun(
        scan, chain if variance_chain is chain else scan.resample(chain), ranks
    )


def _pool_runs(
    runs: list[_ModelRun], weights: list[float], rng: np.random.Generator
) -> NutsDraws:
    """Return draws from the weighted mixture of `runs`, with ranks in place of ell."""
    lengths = [min(run.ranks.shape[1], run.chain.mass.shape[1]) for run in runs]
    total = np.min(np.divide(lengths, weights))
    counts = (total * np.array(weights) + 1e-9).astype(int)
    # The models take turns at random, and the draws of each stay in their order.
    labels = rng.permutation(np.repeat(np.arange(len(runs)), counts))
    order = labels.argsort(kind="stable").argsort()

    def interleave(arrays: list[Array]) -> Array:
        parts = [
            x[:, np.arange(count) * length // count]
            for x, count, length in zip(arrays, counts, lengths, strict=True)
        ]
        return np.concatenate(parts, axis=1)[:, order]

    chains = [run.chain for run in runs]
    return NutsDraws(
        max(
            chains, key=lambda c: c.diagnostics.divergences / c.diagnostics.draws
        ).trace,
        interleave([chain.mass for chain in chains]),
        interleave([run.ranks for run in runs]),
    )
