"""Bands and intervals against a known truth, and against each other."""

import numpy as np
import pytest
import xarray as xr
from numpy.random import default_rng
from numpy.testing import assert_allclose
from pytest import approx
from scipy import signal, stats

import pmfield as pmf
from pmfield.inference import sampling
from pmfield.inference.convergence import ConvergenceWarning
from pmfield.inference.dense_solver import DenseSolver

POSITIVE = (0, None)


def compute_band_coverage(fits, distribution):
    x = distribution.ppf(np.linspace(0.02, 0.98, 49))
    lower, upper = np.transpose([fit.band(x) for fit in fits], (1, 0, 2))
    return np.mean((lower <= distribution.pdf(x)) & (distribution.pdf(x) <= upper))


def draw_chains(seed):
    noise = default_rng(seed).normal(size=(4, 1100))
    return signal.lfilter([0.19**0.5], [1, -0.9], noise)[:, 100:]


def draw_metropolis_chain(seed):
    rng, chain = default_rng(seed), [0.0]
    for step, uniform in zip(rng.normal(0, 8, 4000), rng.random(4000), strict=True):
        proposal = chain[-1] + step
        is_accepted = np.log(uniform) < (chain[-1] ** 2 - proposal**2) / 2
        chain.append(proposal if is_accepted else chain[-1])
    return chain


def test_survival_past_follow_up_is_covered_and_extrapolated():
    weeks = np.ceil(default_rng(2).exponential(150, 400))
    fit = pmf.fit(np.minimum(weeks, 52), POSITIVE, events=weeks <= 52)
    lower, upper = (survival := fit.survival(200)).interval()
    assert fit.identified[1] < 54
    assert lower < np.exp(-200 / 150) < upper
    assert "extrapolated" in repr(survival)
    assert fit.quantile(0.5).extrapolated and not fit.survival(30).extrapolated


def test_peak_on_bound_has_its_height():
    samples = [np.abs(default_rng(seed).normal(size=100)) for seed in range(60)]
    heights = [pmf.fit(x, POSITIVE).pdf(0) for x in samples]
    assert np.median(heights) == approx(0.798, rel=0.12)


def test_band_covers_truth_beside_shifted_reference():
    samples = [default_rng(seed).normal(size=100) for seed in range(40)]
    fits = [pmf.fit(x, reference=stats.norm(0.2)) for x in samples]
    assert compute_band_coverage(fits, stats.norm) > 0.8


def test_data_far_from_reference():
    fit = pmf.fit(default_rng(0).standard_t(2, 1000), reference=stats.norm())
    assert fit.log_departure > 50
    assert fit.pdf([0, 5]) == approx(stats.t(2).pdf([0, 5]), rel=0.25)


def test_reference_with_poles():
    x = default_rng(0).beta(0.5, 0.3, 10_000)
    assert pmf.fit(x, (0, 1), reference=stats.beta(0.5, 0.3)).log_departure < 3


def test_bayes_factor_of_large_samples():
    pairs = [
        [pmf.fit(rng.laplace(size=size)) for size in (345_000, 235_000)]
        for rng in map(default_rng, range(4))
    ]
    shifted = pmf.fit(default_rng(9).laplace(0.03, size=200_000))
    assert min(pmf.log_bayes_factor(*pair) for pair in pairs) > -3
    assert pmf.log_bayes_factor(pairs[0][0], shifted) < -10


def test_band_covers_truth_on_autocorrelated_chains():
    traces = [xr.DataArray(draw_chains(s), dims=("chain", "draw")) for s in range(20)]
    fits = [pmf.fit(trace) for trace in traces]
    assert compute_band_coverage(fits, stats.norm) > 0.82
    assert_allclose(pmf.fit(draw_chains(0), dependent=True).band(0), fits[0].band(0))


def test_metropolis_chain_has_no_atoms_and_is_covered():
    chains = [draw_metropolis_chain(seed) for seed in range(20)]
    fits = [pmf.fit(chain, dependent=True) for chain in chains]
    unflagged_fits = [pmf.fit(chain) for chain in chains]
    assert not any(fit.atoms.values.size for fit in fits + unflagged_fits)
    assert compute_band_coverage(fits, stats.norm) > 0.85
    # Without the flag, only the repeats are discounted, not the autocorrelation.
    assert compute_band_coverage(unflagged_fits, stats.norm) > 0.8


def test_order_of_plain_values_changes_only_notes():
    series = draw_chains(0).ravel()
    ordered, shuffled = pmf.fit(series), pmf.fit(default_rng(0).permutation(series))
    assert np.array_equal(ordered.band(0), shuffled.band(0))
    assert "dependent=True" in repr(ordered)
    assert shuffled.notes == pmf.fit(np.sort(series)).notes == []


def test_moments_in_huge_units():
    skewness = pmf.fit(default_rng(0).normal(size=500) * 1e160).moments()["skewness"]
    assert skewness.mean == approx(0, abs=0.3)


@pytest.mark.parametrize("size", [10, 40, 1000])
def test_band_and_draws_have_one_distribution(size):
    fractions = []
    for seed in range(4):
        fit = pmf.fit(default_rng(seed).gumbel(size=size))
        x = fit.summary_draws.grid.centers  # Between these, a band is interpolated.
        x = x[(fit.cdf(x) > 0.05) & (fit.sf(x) > 0.05)]
        (lower, upper), densities = fit.band(x), fit.summary_draws.pdf(x)
        fractions.append([np.mean(densities < lower), np.mean(densities > upper)])
    assert_allclose(np.mean(fractions, axis=0), 0.05, atol=0.02)


def test_simultaneous_band_holds_whole_draws():
    fit, x = pmf.fit(default_rng(0).gumbel(size=1000)), np.linspace(-1.5, 4, 60)
    curves = fit.draws(2000, 1).pdf(x)
    pointwise, simultaneous = (
        np.mean(((lower <= curves) & (curves <= upper)).all(axis=1))
        for lower, upper in (fit.band(x), fit.band(x, simultaneous=True))
    )
    assert pointwise < 0.7 and simultaneous == approx(0.9, abs=0.04)


def test_highest_density_regions():
    means = default_rng(1).choice([0, 8], 5000, p=[0.7, 0.3])
    fit = pmf.fit(default_rng(0).normal(means))
    regions = fit.hdi(0.8)
    assert regions.shape == (2, 2)
    assert np.diff(fit.cdf(regions)).sum() == approx(0.8)
    assert_allclose(fit.pdf(regions), fit.pdf(regions[0, 0]), rtol=1e-4)
    with_atom = pmf.fit(np.r_[np.zeros(300), 5 + default_rng(0).normal(size=700)])
    assert_allclose(with_atom.hdi(0.3 + 0.7 * 0.683), [[0, 0], [4, 6]], atol=0.15)


def test_slope():
    x = np.array([-1.0, 0.0, 1.5])
    lower, upper = pmf.fit(default_rng(0).normal(size=3000)).slope(x).interval(0.99)
    assert np.all((lower < -x * stats.norm.pdf(x)) & (-x * stats.norm.pdf(x) < upper))
    assert lower[0] > 0 > upper[2]


@pytest.mark.parametrize("size", [300, 30_000])
def test_finest_hides_narrower_peaks(size):
    x = default_rng(0).normal(default_rng(1).choice([-1, 0, 1, 10], size), 0.12)

    def count_peaks(fit):
        density = fit.pdf(np.linspace(-3, 13, 999))
        return signal.find_peaks(density, prominence=0.01)[0].size

    assert (count_peaks(pmf.fit(x)), count_peaks(pmf.fit(x, finest=3))) == (4, 2)


def test_tail_stops_near_abrupt_end():
    """On the log axis these samples look unbounded, but they end at 1."""
    samples = [default_rng(seed).random(200) ** 4 for seed in range(30)]
    assert np.median([pmf.fit(x).ppf(0.99) for x in samples]) == approx(0.96, abs=0.06)


def test_draws_and_band_are_cut_off_as_estimate_is():
    fit = pmf.fit(x := default_rng(1).random(200) ** 4)
    points = x.max() * np.array([0.9, 1.1, 1.3])
    assert_allclose(fit.survival(points).mean, fit.sf(points), rtol=0.4)
    lower, upper = fit.band(points)
    assert lower[-1] < 0.1 * fit.pdf(points[-1]) < upper[-1]
    assert_allclose([draw.cdf(np.inf) for draw in fit.draws(5, 0)], 1)


def test_return_level_interval_has_nominal_coverage():
    distribution = stats.genextreme(-0.2, 100, 30)
    samples = [distribution.rvs(60, random_state=seed) for seed in range(60)]
    intervals = [pmf.fit(x, POSITIVE).quantile(0.998).interval(0.9) for x in samples]
    (lower, upper), expected = np.transpose(intervals), distribution.ppf(0.998)
    assert np.mean((lower <= expected) & (expected <= upper)) >= 0.78


def test_failed_solve_beside_best_component_warns(monkeypatch):
    scan = DenseSolver.scan

    def fail_after_first_index(*arguments):
        indices, table = scan(*arguments)
        return indices[:1], table[:1]

    monkeypatch.setattr(DenseSolver, "scan", fail_after_first_index)
    with pytest.warns(ConvergenceWarning, match="did not converge for 'order 2 on x'"):
        pmf.fit(default_rng(0).normal(size=300), order=2, truncation=(-9, 9))


def test_correlated_draws_at_work_limit_warn(monkeypatch):
    run_slice_steps = sampling.run_slice_steps

    def repeat_draws(*arguments):
        renewed, draws = run_slice_steps(*arguments), arguments[-1]
        draws[:] = draws[np.arange(len(draws)) // 100 * 100]
        return renewed

    monkeypatch.setattr(sampling, "run_slice_steps", repeat_draws)
    monkeypatch.setattr(sampling, "_MAX_WORK", 0)
    fit = pmf.fit(default_rng(0).random(300), (0, 1), order=1, ell=0.1, resolution=0.25)
    with pytest.warns(ConvergenceWarning, match="slice sampler"):
        fit.draws(1000, 0)


def test_heavy_tail_model_barely_raises_sd_of_small_sample():
    ratios = []
    for x in np.random.default_rng(0).normal(size=(6, 30)):
        ratios.append(pmf.fit(x).moments()["sd"].mean / x.std(ddof=1))
    assert np.mean(ratios) < 1.12


def test_tail_of_tied_values_follows_a_step():
    rng = np.random.default_rng(0)
    x = np.r_[rng.lognormal(3, 0.6, 400), 70, 90].round()
    x = x[(x < 45) | (np.arange(x.size) >= 400)]
    assert pmf.fit(x).sf(47) < 2 * np.mean(x > 47)
