"""How long do men and women live after they enter a retirement home, young or old?

Some of the groups are small, and most residents were still alive at the end.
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

table["entered"] = pd.cut(
    table["age at entry"], [0, 78, 120], labels=["by 78", "later"]
)
groups = pmf.fit_groups(lifetimes, ["sex", "entered"], (0, None), data=table)
print(groups)
print(groups.table("survival", horizon=5).round(2))

by_age = groups.contrast(
    ("Female", "by 78"), ("Female", "later"), "survival", horizon=5
)
by_sex = groups.contrast(("Female", "by 78"), ("Male", "by 78"), "survival", horizon=5)
print(f"Difference in survival, early minus late entry: {by_age}")
print(f"Women minus men: {by_sex}")

figure = Figure((5.6, 3.6), layout="constrained")
groups.plot(figure.subplots(), kind="sf").set_xlim(0, 11)  # Nobody was followed longer.
args.output.mkdir(parents=True, exist_ok=True)
figure.savefig(args.output / "lives_by_group.png", dpi=90)
