"""How do the years left to a resident of a retirement home depend on the age at entry?

Most residents were still alive at the end, so their years are right-censored.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import pmfield as pmf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="accepted, but has no effect")
parser.add_argument(
    "--output", type=Path, default=Path("results"), help="output directory"
)
args = parser.parse_args()

table = pd.read_csv(Path(__file__).parents[1] / "comparisons" / "data" / "channing.csv")
table = table[table["exit_months"] > table["entry_months"]]
table["age at entry"] = table["entry_months"] / 12
years = ((table["exit_months"] - table["entry_months"]) / 12).rename("years lived")
lifetimes = pmf.Intervals(years, years.where(table["died"] == 1, np.inf))

model = pmf.fit_conditional(lifetimes, table["age at entry"], (0, None))
print(model)
print(f"Log Bayes factor for a dependence on age: {model.log_bayes_factor:.1f}")
medians = model.quantile(0.5, [75, 85])
print("Median years left at 75 and at 85:", medians)

ages = np.linspace(62, 95, 23)
figure = Figure((10, 3.6), layout="constrained")
left, right = figure.subplots(1, 2)
model.plot(left, quantiles=[0.1, 0.5])
survival = model.summary(lambda density: density.sf(5), ages)
right.plot(ages, survival.median)
right.fill_between(ages, *survival.interval(), alpha=0.25)
right.set(xlabel="age at entry", ylabel="fraction alive after 5 years", ylim=(0, 1))
args.output.mkdir(parents=True, exist_ok=True)
figure.savefig(args.output / "lives_by_age.png", dpi=90)
