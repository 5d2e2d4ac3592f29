"""Is a bump real? Few events in bins, an expected background, and a possible signal.

The counts are simulated, to resemble a search for a particle in four-lepton mass.
"""

import argparse
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
from matplotlib.figure import Figure
from scipy import stats

import pmfield as pmf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="take fewer draws")
parser.add_argument(
    "--output", type=Path, default=Path("results"), help="output directory"
)
args = parser.parse_args()
draw_count = 300 if args.quick else 1000

grid = pmf.Grid(70, 181, 37)
z_boson_peak = 28 * np.diff(stats.cauchy.cdf(grid.edges, 91, 2.5))
background = z_boson_peak + np.linspace(0.3, 1.5, 37)
signal = 7 * np.diff(stats.norm.cdf(grid.edges, 125, 2.5))
counts = np.random.default_rng(0).poisson(background + signal)

# Without a background model: is there a local maximum from 110 to 140?
bins = pmf.Intervals(grid.edges[:-1], grid.edges[1:])
bounds = (grid.lower, grid.upper)
nonparametric = pmf.fit(bins, bounds, counts=counts)
modes = nonparametric.modes().within(110, 140)
mode_probability = 1 - modes.probabilities.get(0, 0)
print(
    f"P(a mode from 110 to 140) = {mode_probability:.2f}; "
    f"if just one, at {modes.positions(1)}"
)

# Do the data depart from the background in any smooth way?
tilted = pmf.fit(
    bins,
    bounds,
    counts=counts,
    reference=lambda x: np.interp(x, grid.centers, background),
)
print(f"Bayes factor for a tilted background: {np.exp(tilted.log_departure):.2f}")

# The tilted background, plus a signal whose strength is 1 in theory.
with pm.Model():
    ell = pmf.SmoothnessScale("ell", grid=grid)
    phi = pmf.FieldPrior("phi", ell=ell, order=1, grid=grid)
    background_scale = pm.LogNormal("background_scale", 0, 0.3)
    strength = pm.HalfNormal("strength", 2)
    fitted_background = pm.Deterministic(
        "background", background_scale * background * pm.math.exp(-phi)
    )
    pm.Poisson("counts", fitted_background + strength * signal, observed=counts)
    idata = pm.sample(draw_count, tune=draw_count, random_seed=0)
print(az.summary(idata, var_names=["strength", "background_scale", "ell"]))

# The likelihood of each strength over that of none, averaged over the background.
strengths = np.linspace(0, 12, 600)
means = az.extract(
    idata, var_names="background", num_samples=300, random_seed=0
).values.T
rates = means[:, None] + strengths[:, None] * signal
log_likelihoods = stats.poisson.logpmf(counts, rates).sum(axis=-1)
likelihood_ratios = np.exp(log_likelihoods - log_likelihoods[:, :1])
# Importance weights, from the background's marginal posterior to that at strength 0.
weights = 1 / np.trapezoid(
    likelihood_ratios * stats.halfnorm.pdf(strengths, scale=2), strengths
)
likelihood = weights @ likelihood_ratios / weights.sum()
bayes_factors = {
    scale: np.trapezoid(
        likelihood * stats.halfnorm.pdf(strengths, scale=scale), strengths
    )
    for scale in (0.5, 1, 2, 4)
}
for scale, factor in bayes_factors.items():
    print(f"Bayes factor for a signal, with a prior of scale {scale}: {factor:.1f}")

figure = Figure((9, 3.4), layout="constrained")
left, right = figure.subplots(1, 2)
nonparametric.plot(left, label="nonparametric fit")
left.plot(grid.centers, background / background.sum() / grid.width, label="background")
left.set(xlabel="mass (GeV)")
left.legend()
right.hist(az.extract(idata, var_names="strength"), 30, density=True)
right.set(xlabel="signal strength", ylabel="posterior density")
args.output.mkdir(parents=True, exist_ok=True)
figure.savefig(args.output / "four_leptons.png", dpi=90)
