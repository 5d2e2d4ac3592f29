"""A narrow signal on a smooth background whose shape is unknown."""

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

# 1900 background events and 100 of signal, at a mass of 125 with a resolution of 1.5.
rng = np.random.default_rng(0)
mass = np.r_[100 + 80 * rng.beta(1.3, 2.6, 1900), rng.normal(125, 1.5, 100)]
grid = pmf.Grid(100, 180, 40)

with pm.Model() as model:
    fraction = pm.Beta("fraction", 1, 9)
    position = pm.Normal("position", 125, 1)
    ell = pmf.SmoothnessScale("ell", grid=grid)
    phi = pmf.FieldPrior("phi", ell=ell, order=2, grid=grid)
    components = [
        pmf.FieldDensity.dist(phi=phi, grid=grid),
        pm.Normal.dist(position, 1.5),
    ]
    pm.Mixture("mass", w=[1 - fraction, fraction], comp_dists=components, observed=mass)
    idata = pm.sample(draw_count, tune=draw_count, random_seed=0)

print(az.summary(idata, var_names=["fraction", "position", "ell"]))
print("The true fraction is 0.05.")

figure = Figure((9, 3.4), layout="constrained")
left, right = figure.subplots(1, 2)
posterior = az.extract(idata)
fine_grid = np.linspace(grid.lower, grid.upper, 400)
signal = (
    stats.norm.pdf(fine_grid[:, None], posterior["position"], 1.5)
    * posterior["fraction"].values
)
background_density = pmf.from_posterior(idata, "mass", model).summary(
    lambda d: d.pdf(fine_grid)
)
background = pmf.Estimate(
    (1 - posterior["fraction"].values[:, None]) * background_density.draws
)
total = background.mean + signal.mean(axis=1)
left.hist(mass, 80, range=(grid.lower, grid.upper), density=True, color="0.8")
left.fill_between(
    fine_grid, *background.interval(), alpha=0.4, label="background, 90% band"
)
left.plot(fine_grid, total, "C1", label="with the signal")
left.set(xlabel="mass", ylabel="density")
left.legend()
right.hist(posterior["fraction"], 30, density=True)
right.axvline(0.05, color="k")
right.set(xlabel="signal fraction", ylabel="posterior density")
args.output.mkdir(parents=True, exist_ok=True)
figure.savefig(args.output / "signal_background.png", dpi=90)
