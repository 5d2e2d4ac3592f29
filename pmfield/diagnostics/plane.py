"""The saddle and ell* on a pair of grids, compared with NUTS."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pymc as pm

from pmfield.diagnostics.agreement import Difference, NutsDraws, NutsReference
from pmfield.diagnostics.report import Comparison, compute_lognormal_band
from pmfield.kernels.compile import Array
from pmfield.lattice.plane import (
    Plane,
    PlanePosterior,
    PlaneScan,
    as_plane,
    as_plane_order,
)
from pmfield.pymc import FieldCounts, FieldPrior, SmoothnessScale

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_CELLS = 1024  # The saddle's matrices are dense.


def compare_on_plane(
    points: Any,
    grids: Any,
    order: Any,
    draws: int,
    rng: np.random.Generator,
    **options: Any,
) -> PlaneComparison:
    plane = as_plane(grids)
    order = as_plane_order(order)
    if plane.cells > MAX_CELLS:
        raise ValueError(
            f"A comparison takes up to {MAX_CELLS} cells, not {plane.cells}."
        )
    counts = plane.count_points(points)
    if not counts.any():
        raise ValueError("There are no data: 0 points.")
    coords = {"cell_x": grids[0].centers, "cell_y": grids[1].centers}
    with pm.Model(coords=coords) as model:
        ell = SmoothnessScale("ell", grid=grids)
        phi = FieldPrior("phi", ell, order, grid=grids, dims=tuple(coords))
        FieldCounts("counts", phi, grids, observed=pm.Data("observed_counts", counts))
        pm.Deterministic("mass", (pm.math.exp(-phi) * plane.area_fractions).ravel())
    chain = NutsReference(model).sample(draws, rng, **options)
    log_base = np.log(plane.area_fractions).ravel()
    basis = plane.build_basis(plane.cells - 1)
    return PlaneComparison(
        chain, PlaneScan(PlanePosterior(plane, order, counts.ravel(), log_base, basis))
    )


@dataclass(frozen=True, eq=False, repr=False)
class PlaneComparison(Comparison):
    """The backend's answers in the plane, and how far each is from a chain's.

    Q_cl is the saddle at ell*. Q_est adds the fluctuations by variational Bayes, and is
    averaged over ell. The `verdict` rests on the `REQUIRED` answers.
    """

    UNITS: ClassVar[dict[str, str]] = {
        "Q_cl": "posterior sd",
        "Q_est": "posterior sd",
        "one-loop band": "posterior sd",
        "ell*": "nats lost",
        "ell, laplace": "probability",
    }
    REQUIRED: ClassVar[tuple[str, ...]] = ("Q_est", "ell*")

    chain: NutsDraws
    laplace: PlaneScan

    @property
    def plane(self) -> Plane:
        return self.laplace.posterior.plane

    @cached_property
    def masses(self) -> dict[str, Array]:
        """Each cell's mass under Q_cl and Q_est, flattened as in the chain."""
        return {
            "Q_cl": self.laplace.peak.masses,
            "Q_est": self.laplace.compute_mean_masses(),
        }

    def plot(
        self, figure: Figure | None = None, label: tuple[str, str] = ("x", "y")
    ) -> Figure:
        """Plot the mean of NUTS, each answer's difference, and the posterior of ell."""
        from matplotlib import pyplot

        figure = figure or pyplot.figure(figsize=(15, 3.4), layout="constrained")
        *map_axes, ell_axes = figure.subplots(1, 4)
        plane = self.plane
        has_valid_chain = not self.chain.diagnostics.failures
        mean = (
            self.chain.mass.mean(axis=(0, 1))
            if has_valid_chain
            else self.masses["Q_cl"]
        )
        density = mean / (plane.area_fractions.ravel() * plane.length**2)
        title = "NUTS mean: density" if has_valid_chain else "Q_cl: density"
        layers: dict[str, tuple[Array, Any]] = {title: (density, {"cmap": "Blues"})}
        for name, masses in self.masses.items() if has_valid_chain else ():
            difference = (masses - mean) / (self.chain.spread / plane.cells)
            layers[f"{name} less NUTS (posterior sd)"] = (
                difference,
                {"cmap": "RdBu_r", "vmin": -0.5, "vmax": 0.5},
            )
        for ax, (title, (values, style)) in zip(map_axes, layers.items(), strict=False):
            edges = [grid.edges for grid in plane.grids]
            figure.colorbar(
                ax.pcolormesh(*edges, values.reshape(plane.shape).T, **style)
            )
            x, y = (str(text).replace("$", r"\$") for text in label)
            ax.set(title=title, xlabel=x, ylabel=y)
        probabilities = np.linspace(0.001, 0.999, 400)
        ells = self.laplace.quantile(probabilities)
        if has_valid_chain:
            heights, bins = np.histogram(np.log(self._ell), 40, density=True)
            ell_axes.stairs(heights, np.exp(bins), fill=True, alpha=0.35, label="NUTS")
        ell_axes.plot(
            ells, np.gradient(probabilities, np.log(ells)), "C1", label="laplace"
        )
        if np.isfinite(self.laplace.ell_star):
            ell_axes.axvline(
                self.laplace.ell_star, color="C1", linestyle="--", label="ℓ*"
            )
        ell_axes.set(
            xlabel="ℓ", ylabel="posterior density of log ℓ", xscale="log", ylim=0
        )
        ell_axes.xaxis.set_minor_formatter("")
        ticks = self.laplace.quantile([0.01, 0.5, 0.99])
        ell_axes.set_xticks(ticks, [f"{tick:.2g}" for tick in ticks])
        ell_axes.legend(fontsize=8)
        return figure

    @property
    def _scans(self) -> dict[str, Any]:
        return {"laplace": self.laplace}

    @property
    def _length(self) -> float:
        return self.plane.length

    def _compute_differences(self) -> list[Difference]:
        peak, judge = self.laplace.peak, self.chain.judge
        variances = self.laplace.posterior.compute_variances(peak)
        band = compute_lognormal_band(np.log(peak.masses + 1e-300), variances)
        one_loop = judge(peak.masses, band, self.laplace.quantile).differences
        mean = judge(self.masses["Q_est"]).differences["density"]
        return [
            one_loop["density"],
            mean,
            one_loop["band"],
            self._compute_peak_difference(),
            one_loop["ell"],
        ]
