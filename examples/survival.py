"""How long do the residents of a retirement home live?

The ages are left-truncated at entry, and most are right-censored by the study's end.
"""

import argparse
from pathlib import Path
from typing import Any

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


def fit_lifetimes(rows: pd.DataFrame, **options: Any) -> pmf.Fit:
    age = rows["exit_months"] / 12
    lifetimes = pmf.Intervals(age, np.where(rows["died"], age, np.inf))
    return pmf.fit(
        lifetimes, (0, None), truncation=(rows["entry_months"] / 12, None), **options
    )


table = pd.read_csv(Path(__file__).parents[1] / "comparisons" / "data" / "channing.csv")
try:
    fit_lifetimes(table)
except ValueError as error:
    print(error)
table = table[table["exit_months"] > table["entry_months"]]

print(fit_lifetimes(table))

# Few residents entered before 68, and both such men died, so condition on reaching 68.
table = table[table["exit_months"] > 68 * 12]
table = table.assign(entry_months=table["entry_months"].clip(lower=68 * 12))
pooled = fit_lifetimes(table)
print("Survival to 80 and 90:", pooled.survival([80, 90], given=68))
print("Median age at death:", pooled.quantile(0.5, given=68))

groups = {sex: fit_lifetimes(rows) for sex, rows in table.groupby("sex")}
women, men = (groups[sex].quantile(0.5, given=68) for sex in ("Female", "Male"))
difference = pmf.Estimate(women.draws - men.draws)
print(f"Medians: women {women}, men {men}\nDifference: {difference} years")

# The men are few, so use the women's density as their reference.
tilted = fit_lifetimes(table[table["sex"] == "Male"], reference=groups["Female"])
print("Men's median, on the women's shape:", tilted.quantile(0.5, given=68))
print(f"Bayes factor for the sexes differing: {np.exp(tilted.log_departure):.2f}")

ages = np.linspace(68, 100, 65)
figure = Figure((9, 3.4), layout="constrained")
left, right = figure.subplots(1, 2)
for sex, fit in groups.items():
    for ax, curve in ((left, fit.survival(ages, given=68)), (right, fit.hazard(ages))):
        ax.plot(ages, curve.median, label=sex)
        ax.fill_between(ages, *curve.interval(0.9), alpha=0.25)
left.set(xlabel="age", ylabel="survival from 68")
right.set(xlabel="age", ylabel="hazard per year", yscale="log")
left.legend()
args.output.mkdir(parents=True, exist_ok=True)
figure.savefig(args.output / "survival.png", dpi=90)
