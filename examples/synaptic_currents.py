"""Are synaptic currents quantal? Count the modes of 346 amplitudes, and compare two."""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import pmfield as pmf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="accepted, but has no effect")
parser.add_argument(
    "--output", type=Path, default=Path("results"), help="output directory"
)
args = parser.parse_args()

data_path = Path(__file__).parents[1] / "comparisons" / "data" / "paulsen_epsc.csv"
fit = pmf.fit(pd.read_csv(data_path)["current_pA"], bounds=(0, None))
print(fit)

modes = fit.modes(prominence=0.01)
probabilities = modes.probabilities
three_or_more = sum(
    probability for count, probability in probabilities.items() if count >= 3
)
print(
    f"P(1 mode) = {probabilities[1]:.2f}, P(2) = {probabilities[2]:.2f}, "
    f"P(3 or more) = {three_or_more:.2f}"
)
positions = modes.positions(2)
ratio = pmf.Estimate(positions.draws[:, 1] / positions.draws[:, 0])
print(f"Given two modes, they lie at {positions} pA.\nTheir ratio is {ratio}.")

figure = Figure((6, 3.4), layout="constrained")
ax = fit.plot(figure.subplots())
for lower, upper in zip(*positions.interval(0.9), strict=True):
    ax.axvspan(lower, upper, color="C1", alpha=0.25, linewidth=0)
ax.set(xlabel="current (pA)", title="Density and modes, with 90% intervals")
args.output.mkdir(parents=True, exist_ok=True)
figure.savefig(args.output / "synaptic_currents.png", dpi=90)
