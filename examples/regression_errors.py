"""A regression whose errors have an unknown density: here, a bimodal one.

The field tilts a logistic base. Learning the two modes makes the slope much more
precise than least squares. The location of the errors absorbs the intercept.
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

rng = np.random.default_rng(0)
x = rng.normal(size=300)
y = 1 + 2 * x + rng.choice([-1, 1], x.size, p=[0.6, 0.4]) + rng.normal(0, 0.35, x.size)

# The base needs only a rough centre and width: the field can correct both.
least_squares = stats.linregress(x, y)
width = np.std(y - least_squares.slope * x) / 1.5
grid = pmf.Grid(0, 1, 48)  # With a base, the grid covers its probabilities.

with pm.Model() as model:
    slope = pm.Normal(
        "slope", least_squares.slope, 10 * least_squares.stderr
    )  # A weak prior.
    ell = pmf.SmoothnessScale("ell", grid=grid)
    phi = pmf.FieldPrior("phi", ell=ell, order=2, grid=grid)
    base = pm.Logistic.dist(least_squares.intercept + slope * x, width)
    pmf.FieldDensity("y", phi=phi, grid=grid, base=base, observed=y)
    idata = pm.sample(draw_count, tune=draw_count, random_seed=0)

print(az.summary(idata, var_names=["slope", "ell"]))
print(f"Least squares: {least_squares.slope:.3f} +- {least_squares.stderr:.3f}.")
print("The true slope is 2.")

figure = Figure((9, 3.4), layout="constrained")
left, right = figure.subplots(1, 2)
slopes = az.extract(idata, var_names="slope").to_numpy()
left.hist(y - slopes.mean() * x, 40, density=True, color="0.8")
# At x = 0 the density of y is that of the errors.
errors = pmf.from_posterior(idata, "y", model, index=int(np.abs(x).argmin()))
errors.plot(left, xlim=(-1.5, 3.5))
left.set(xlabel="y - slope x", ylabel="density", title="The errors, with a 90% band")
values = least_squares.slope + least_squares.stderr * np.linspace(-4, 4, 200)
right.hist(slopes, 30, density=True, label="field errors")
right.plot(
    values,
    stats.norm.pdf(values, least_squares.slope, least_squares.stderr),
    label="least squares",
)
right.axvline(2, color="k", label="truth")
right.set(xlabel="slope", ylabel="posterior density")
right.legend()
args.output.mkdir(parents=True, exist_ok=True)
figure.savefig(args.output / "regression_errors.png", dpi=90)
