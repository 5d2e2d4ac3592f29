"""Censored regression: the years that the residents of a retirement home had left.

This is an accelerated failure time model: age at entry and sex scale the time, whose
baseline is an exponential distribution tilted by a field. Most residents were still
alive when the study ended, so their times are right-censored.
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

table = pd.read_csv(Path(__file__).parents[1] / "comparisons" / "data" / "channing.csv")
table = table[table["exit_months"] > table["entry_months"]]
years = ((table["exit_months"] - table["entry_months"]) / 12).to_numpy()
lifetimes = pmf.Intervals(years, np.where(table["died"], years, np.inf))
decades = (table["entry_months"].to_numpy() / 12 - 75) / 10
is_male = (table["sex"] == "Male").to_numpy(float)
grid = pmf.Grid(0, 1, 32)  # With a base, the grid covers its probabilities.

with pm.Model() as model:
    per_decade = pm.Normal("per_decade")
    male_effect = pm.Normal("male_effect")
    # The base needs only a rough scale, because the field can correct it.
    base = pm.Exponential.dist(
        scale=14 * pm.math.exp(per_decade * decades + male_effect * is_male)
    )
    phi = pmf.FieldPrior("phi", pmf.SmoothnessScale("ell", grid=grid), 2, grid=grid)
    pmf.FieldDensity("years", phi, grid, base=base, observed=lifetimes)
    idata = pm.sample(draw_count, tune=draw_count, random_seed=0)
print(az.summary(idata, var_names=["per_decade", "male_effect", "ell"]))

times = np.linspace(0, 11, 45)
figure = Figure((6, 3.6), layout="constrained")
ax = figure.subplots()
for age in 70, 85:
    row_index = int(np.argmin(abs(decades - (age - 75) / 10) + is_male))
    survival = pmf.from_posterior(idata, "years", model, index=row_index).survival(
        times
    )
    ax.plot(times, survival.median, label=f"a woman who entered at {age}")
    ax.fill_between(times, *survival.interval(0.9), alpha=0.25)
ax.set(xlabel="years since entry", ylabel="survival probability", ylim=(0, 1))
ax.legend()
args.output.mkdir(parents=True, exist_ok=True)
figure.savefig(args.output / "censored_regression.png", dpi=90)
