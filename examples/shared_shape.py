"""Groups that share a shape: the ages at which women and men entered a retirement home.

There are 365 women and only 97 men, so the men's curve borrows from the women's.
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
age = table["entry_months"] / 12
group, sexes = pd.factorize(table["sex"])
grid = pmf.Grid(55, 100, 36)

with pm.Model(coords={"sex": sexes, "age": grid.centers}) as model:
    ell = pmf.SmoothnessScale("ell", grid=grid)
    shared = pmf.FieldPrior("shared", ell, order=2, grid=grid, dims="age")
    ell_group = pmf.SmoothnessScale("ell_group", grid=grid)
    deviations = pmf.FieldPrior(
        "deviations", ell_group, order=2, grid=grid, dims=("sex", "age")
    )
    pmf.FieldDensity("entry", shared + deviations[group], grid, observed=age)
    idata = pm.sample(draw_count, tune=draw_count, random_seed=0)
print(az.summary(idata, var_names=["ell", "ell_group"]))

medians = {}
figure = Figure((9, 3.4), layout="constrained")
for k, ax in enumerate(figure.subplots(1, 2, sharey=True)):
    # The density of any one member is that of the group.
    fit = pmf.from_posterior(idata, "entry", model, index=int(np.argmax(group == k)))
    medians[sexes[k]] = fit.quantile(0.5)
    fit.plot(ax)
    ax.set(title=sexes[k], xlabel="age at entry")
difference = pmf.Estimate(medians["Male"].draws - medians["Female"].draws)
print(f"The median man entered later than the median woman by {difference} years.")
args.output.mkdir(parents=True, exist_ok=True)
figure.savefig(args.output / "shared_shape.png", dpi=90)
