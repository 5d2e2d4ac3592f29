"""Partial pooling: small groups share a shape, and each deviates from it smoothly."""

import argparse
from pathlib import Path

import arviz as az
import numpy as np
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

# Times of day: two rush hours, whose balance differs between eight stations.
rng = np.random.default_rng(0)
grid = pmf.Grid(0, 24, 48, periodic=True)
angle = 2 * np.pi * grid.centers / 24
tilts = np.linspace(-0.8, 0.8, 8)
truth = np.exp(-1.3 * np.cos(2 * angle) + np.outer(tilts, np.sin(angle)))
truth /= truth.sum(axis=1, keepdims=True) * grid.width
station = np.repeat(np.arange(8), 25)
hours = np.array([rng.choice(grid.centers, p=truth[k] * grid.width) for k in station])
hours += grid.width * rng.uniform(-0.5, 0.5, hours.size)

with pm.Model(coords={"station": range(8), "hour": grid.centers}) as model:
    ell = pmf.SmoothnessScale("ell", grid=grid)
    shared = pmf.FieldPrior("shared", ell=ell, order=2, grid=grid, dims="hour")
    ell_group = pmf.SmoothnessScale("ell_group", grid=grid)
    deviations = pmf.FieldPrior(
        "deviations", ell=ell_group, order=2, grid=grid, dims=("station", "hour")
    )
    pmf.FieldDensity("x", phi=shared + deviations[station], grid=grid, observed=hours)
    idata = pm.sample(draw_count, tune=draw_count, random_seed=0)

print(az.summary(idata, var_names=["ell", "ell_group"]))
fits = [
    pmf.from_posterior(idata, shared + deviations, model, index=k) for k in range(8)
]
pooled = np.array([fit.pdf(grid.centers) for fit in fits])
separate = np.array(
    [
        pmf.scan(grid.counts(hours[station == k]), grid, 2).mean_density()
        for k in range(8)
    ]
)
pooled_error, separate_error = (
    12 * np.abs(q - truth).mean() for q in (pooled, separate)
)
print(
    f"Mean total variation: {pooled_error:.3f} pooled, {separate_error:.3f} separately."
)

figure = Figure((11, 4.6), layout="constrained")
for k, ax in enumerate(figure.subplots(2, 4, sharex=True, sharey=True).flat):
    ax.fill_between(grid.centers, *fits[k].band(grid.centers), alpha=0.3)
    ax.plot(grid.centers, pooled[k], label="pooled")
    ax.plot(grid.centers, separate[k], label="separate")
    ax.plot(grid.centers, truth[k], "k--", label="truth")
    ax.set_title(f"station {k}")
figure.axes[0].legend()
figure.supxlabel("hour")
figure.supylabel("density")
args.output.mkdir(parents=True, exist_ok=True)
figure.savefig(args.output / "partial_pooling.png", dpi=90)
