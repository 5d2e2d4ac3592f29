"""The population behind noisy estimates: how dangerous were Britain's coal mines?

The count of disasters in three years is a noisy estimate of the rate in those years.
Its square root has a standard error of nearly 0.5, whatever the rate.
"""

import argparse
from pathlib import Path

import arviz as az
import numpy as np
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

table = pd.read_csv(
    Path(__file__).parents[1] / "comparisons" / "data" / "coal_disasters.csv"
)
counts = np.histogram(table["year"], np.arange(1851, 1963, 3))[0]
estimates = np.sqrt((counts + 3 / 8) / 3)
noise_sd = 0.5 / np.sqrt(3)
grid = pmf.Grid(0, 3, 24)

with pm.Model() as model:
    phi = pmf.FieldPrior("phi", pmf.SmoothnessScale("ell", grid=grid), 2, grid=grid)
    pmf.FieldDensity("root_rate", phi, grid, noise=noise_sd, observed=estimates)
    idata = pm.sample(draw_count, tune=draw_count, random_seed=0)
print(az.summary(idata, var_names="ell"))

population = pmf.from_posterior(idata, "root_rate", model)
population_sd = population.moments()["sd"]
print(
    f"The estimates spread by {estimates.std():.2f}, "
    f"and the true values by {population_sd}."
)
print(
    "Share of periods with over two disasters a year:", population.probability(2**0.5)
)

figure = Figure((6, 3.6), layout="constrained")
population.plot(figure.subplots()).set(xlabel="square root of the disasters per year")
args.output.mkdir(parents=True, exist_ok=True)
figure.savefig(args.output / "noisy_population.png", dpi=90)
