"""A density with a hyperprior, predictive checks, and LOO against a log-normal.

The data are the amplitudes of 346 synaptic currents.
"""

import argparse
from pathlib import Path

import arviz as az
import pandas as pd
import pymc as pm
from matplotlib.figure import Figure

import pmfield as pmf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="take fewer draws")
parser.add_argument(
    "--output", type=Path, default=Path("results"), help="output directory"
)
args = parser.parse_args()
draw_count = 300 if args.quick else 1000

data_path = Path(__file__).parents[1] / "comparisons" / "data" / "paulsen_epsc.csv"
x = pd.read_csv(data_path)["current_pA"].to_numpy()
grid = pmf.Grid(2, 30, 64)

with pm.Model(coords={"current": grid.centers}) as model:
    ell = pmf.SmoothnessScale("ell", grid=grid)
    phi = pmf.FieldPrior("phi", ell=ell, order=2, grid=grid, dims="current")
    pmf.FieldDensity("x", phi=phi, grid=grid, observed=x)
    idata = pm.sample(draw_count, tune=draw_count, random_seed=0)
    pm.compute_log_likelihood(idata)
    pm.sample_posterior_predictive(idata, extend_inferencedata=True, random_seed=0)

with pm.Model():
    pm.LogNormal("x", pm.Normal("mu", 2, 2), pm.HalfNormal("sigma", 1), observed=x)
    parametric = pm.sample(draw_count, tune=draw_count, random_seed=0)
    pm.compute_log_likelihood(parametric)

print(az.summary(idata, var_names="ell"))
ranking = az.compare({"field": idata, "log-normal": parametric})
print(ranking)

figure = Figure((9, 3.4), layout="constrained")
left, right = figure.subplots(1, 2, sharex=True)
pmf.from_posterior(idata, "x", model).plot(left)
left.set(xlabel="current (pA)", ylabel="density", title="Posterior mean and 90% band")
for replicate in idata["posterior_predictive"]["x"][0, :40]:
    right.ecdf(replicate, color="C0", alpha=0.2)
right.ecdf(x, color="k")
right.set(
    xlabel="current (pA)",
    ylabel="cumulative probability",
    title="The data and 40 replicates",
)
args.output.mkdir(parents=True, exist_ok=True)
figure.savefig(args.output / "density_check.png", dpi=90)
