"""Update a decay curve in batches, with each posterior as the next prior."""

import argparse
from pathlib import Path

import numpy as np
import pymc as pm

import pmfield as pmf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="use two batches, not three")
parser.add_argument(
    "--output", type=Path, default=Path("results"), help="output directory"
)
args = parser.parse_args()

rng = np.random.default_rng(0)
truths, noise_sd = {"height": 3.0, "rate": 0.8}, 0.5
times = rng.uniform(0.5, 4, (3, 10))
signals = rng.normal(truths["height"] * np.exp(-truths["rate"] * times), noise_sd)
if args.quick:
    times, signals = times[:2], signals[:2]

posteriors, trace = {}, None
for number, (time, signal) in enumerate(zip(times, signals, strict=True), 1):
    with pm.Model():
        if trace is None:
            variables = {name: pm.HalfNormal(name, 3) for name in truths}
        else:  # The earlier rows are no longer needed.
            variables = pmf.create_prior("prior", trace)
        expected = variables["height"] * pm.math.exp(-variables["rate"] * time)
        pm.Normal("signal", expected, noise_sd, observed=signal)
        trace = pm.sample(random_seed=rng, progressbar=False)
    posteriors[f"after batch {number}"] = trace
    rates = trace["posterior"]["rate"]
    print(f"After batch {number} the rate is {rates.mean():.2f} ± {rates.std():.2f}.")

figure = pmf.corner(posteriors, list(truths), truths=truths, filled=False)
args.output.mkdir(parents=True, exist_ok=True)
figure.savefig(args.output / "update_in_batches.png", dpi=90)
