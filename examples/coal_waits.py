"""Did British coal mines get safer? Each explosion's date, and the time to the next."""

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

data_path = Path(__file__).parents[1] / "comparisons" / "data" / "coal_disasters.csv"
years = pd.read_csv(data_path)["year"].to_numpy()
waiting_times = pd.DataFrame({"year": years[:-1], "years to the next": np.diff(years)})
joint = pmf.fit_joint(waiting_times, bounds=((1851, 1962), (0, None)))
print(joint)
print(f"The log Bayes factor for dependence is {joint.log_dependence:.1f}.")
print(f"The mutual information is {joint.mutual_information()} nats.")

figure = Figure((10, 4.8), layout="constrained")
left, right = np.ravel(figure.subfigures(1, 2, width_ratios=(5, 4), squeeze=False))
joint.plot(left, prob=(0.5, 0.9))
ax = right.subplots()
medians = {}
for year in (1870, 1920):
    waiting_time = joint.conditional("years to the next", given=year)
    medians[year] = waiting_time.quantile(0.5)
    print(f"In {year} the median wait was {medians[year]} years.")
    waiting_time.plot(ax, xlim=(0, 3), label=f"in {year}")
ax.set(
    xlabel="years to the next explosion", title="Conditional densities, with 90% bands"
)
ax.legend()
args.output.mkdir(parents=True, exist_ok=True)
figure.savefig(args.output / "coal_waits.png", dpi=90)
