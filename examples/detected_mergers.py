"""The masses of merging black holes, when heavy ones are easier to detect.

The survey is simulated, so the truth is known. Each detection comes with posterior
samples of its log mass, and the sensitivity comes from simulated injections.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

import pmfield as pmf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="use fewer injections")
parser.add_argument(
    "--output", type=Path, default=Path("results"), help="output directory"
)
args = parser.parse_args()

rng, merger_count, error = np.random.default_rng(0), 10_000, 0.15
components = stats.norm(np.log(10), 0.3), stats.norm(np.log(35), 0.2)
fractions = 0.85, 0.15


def observe(log_masses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the measured log masses, and whether each signal is loud enough."""
    measured = rng.normal(log_masses, error)
    distances = rng.random(log_masses.size) ** (1 / 3)  # Uniform in a sphere.
    return measured, (np.exp(measured) / 100) ** (5 / 6) > distances


log_masses = np.concatenate(
    [
        component.rvs(count, rng)
        for component, count in zip(
            components, rng.multinomial(merger_count, fractions), strict=True
        )
    ]
)
measured, is_detected = observe(log_masses)
samples = rng.normal(measured[is_detected, None], error, (is_detected.sum(), 1000))

source = stats.uniform(0.5, 4.5)
injections = source.rvs(100_000 if args.quick else 500_000, rng)
selection = pmf.Selection.from_injections(
    injections[observe(injections)[1]], source, injections.size
)

rows = pmf.Likelihoods.from_samples(samples)
population = pmf.fit(rows, selection=selection)
print(population)
lower, upper = np.log([7, 100])  # Both are within the identified range.
total = population.estimate_total(lower, upper)
true_total = np.count_nonzero((lower < log_masses) & (log_masses <= upper))
print(f"Mergers of 7 to 100 solar masses: {total:.0f}. The truth is {true_total}.")

figure = Figure((6, 4), layout="constrained")
ax, x = figure.subplots(), np.linspace(1.3, 4.5, 300)
population.plot(ax, data=False, xlim=(1.3, 4.5), label="before selection")
pmf.fit(rows).plot(ax, data=False, xlim=(1.3, 4.5), label="detected")
truth = np.dot(fractions, [component.pdf(x) for component in components])
ax.plot(x, truth, "k--", linewidth=1, label="truth")
ax.set(xlabel="log of the mass in solar masses")
ax.legend()
args.output.mkdir(parents=True, exist_ok=True)
figure.savefig(args.output / "detected_mergers.png", dpi=90)
