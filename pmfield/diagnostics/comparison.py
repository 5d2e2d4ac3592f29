"""Fit one sample with the backend and with NUTS, and compare the two."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike

from pmfield.core.draws import Draws
from pmfield.core.grid import Grid
from pmfield.data.containers import as_native_column
from pmfield.data.likelihoods import Likelihoods
from pmfield.diagnostics.agreement import (
    Agreement,
    Difference,
    NutsDraws,
    NutsReference,
)
from pmfield.diagnostics.latent import compare_on_likelihoods
from pmfield.diagnostics.plane import PlaneComparison, compare_on_plane
from pmfield.diagnostics.plot import plot_comparison
from pmfield.diagnostics.report import Comparison, compute_lognormal_band
from pmfield.kernels.compile import Array
from pmfield.lattice.plane import is_grid_pair
from pmfield.lattice.saddle import Saddle, saddle
from pmfield.lattice.scan import Scan, scan
from pmfield.pymc import FieldDensity, FieldPrior, SmoothnessScale
from pmfield.pymc.arguments import encode_times, require_grid
from pmfield.validation import RandomState, as_order, as_samples, as_whole_number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_RELATIVE_ELL = 1e6  # In lengths of the grid. It replaces an infinite ell*.


def compare_with_nuts(
    x: ArrayLike | Likelihoods,
    grid: Grid | tuple[Grid, Grid],
    order: int | None = None,
    *,
    draws: int = 2000,
    random_state: RandomState = 0,
    progress_bar: bool = False,
) -> NutsComparison | PlaneComparison | Agreement:
    """Judge Q_cl, ell* and the backend's other answers by NUTS on the same model.

    Both sides use the lattice model of `saddle` and the default hyperprior.

    Parameters
    ----------
    x : array_like or Likelihoods
        The sample. On a pair of grids its shape is (n, 2). `Likelihoods` are fitted by
        the dense solver, with a density that is continuous between the centres.
    grid : Grid or pair of Grid
        The cells of the field.
    order : {1, 2, 3}, optional
        The derivative that is penalised. By default 1, or 2 on a pair of grids.
    draws : int, default 2000
        The draws of each of four chains. If they fail their diagnostics, they run
        again with smaller steps and more draws.
    random_state : int or numpy.random.Generator, default 0
        The seed.
    progress_bar : bool, default False
        Whether nutpie shows its progress.

    Returns
    -------
    NutsComparison, PlaneComparison or Agreement
        It prints a report, and has `verdict`, `distances`, `ells`, `trace` and `plot`.
        For `Likelihoods` it is an `Agreement`, like that of `Fit.check`.

    Examples
    --------
    >>> x = np.random.default_rng(0).beta(2, 5, 300)
    >>> grid = pmf.Grid(0, 1, 64)
    >>> pmf.compare_with_nuts(x, grid, order=2).verdict  # doctest: +SKIP
    'agrees'
    >>> pmf.compare_with_nuts([], grid)
    Traceback (most recent call last):
    ValueError: There are no data: 0 values.
    """
    draws = as_whole_number(draws, "draws", 100, 100_000)
    if is_grid_pair(grid):
        rng = np.random.default_rng(random_state)
        return compare_on_plane(x, grid, order, draws, rng, progress_bar=progress_bar)
    grid = require_grid(grid)
    order = 1 if order is None else order
    order, rng = as_order(order, grid.cells), np.random.default_rng(random_state)
    if isinstance(x, Likelihoods):
        return compare_on_likelihoods(
            x, grid, order, draws, rng, progress_bar=progress_bar
        )
    x = as_samples(encode_times(as_native_column(x), grid.calendar, "values"))
    counts = grid.counts(x)
    if x.size == 0:
        raise ValueError("There are no data: 0 values.")
    with pm.Model(coords={"cell": grid.centers}) as model:
        ell = SmoothnessScale("ell", grid=grid)
        phi = FieldPrior("phi", ell, order, grid=grid, dims="cell")
        FieldDensity("x", phi, grid, interpolate=False, observed=x)
        pm.Deterministic(
            "mass", pm.math.exp(-phi) * grid.widths / grid.length, dims="cell"
        )
    chain = NutsReference(model).sample(draws, rng, progress_bar=progress_bar)
    return NutsComparison.of(counts, grid, order, chain, rng)


@dataclass(frozen=True, eq=False, repr=False)
class NutsComparison(Comparison):
    """The backend's answers for one sample, and how far each is from a chain's.

    `compare_with_nuts` returns it.

    Attributes
    ----------
    verdict : {"agrees", "differs", "inconclusive"}
        It rests on the `REQUIRED` answers, which are the recommended ones.
    distances : pandas.DataFrame
        A row for each answer, including those of the one-loop approximation.
    ells : pandas.DataFrame
        Quantiles of ell and the peak of its evidence, by each method.
    counts : ndarray
        The sample's count in each cell.
    chain : NutsDraws
        The run of NUTS. Its `trace` is for ArviZ.
    saddle : Saddle
        The saddle at ell*, whose density is Q_cl.
    laplace, corrected : Scan
        The scans over ell, by each method.
    mean_density : ndarray
        Q_est.
    draws : Draws
        The backend's draws of the density.
    seconds : dict of str to float
        The wall time of each step.
    """

    UNITS: ClassVar[dict[str, str]] = {
        "Q_cl": "posterior sd",
        "Q_est": "posterior sd",
        "one-loop band": "posterior sd",
        "drawn band": "posterior sd",
        "ell*": "nats lost",
        "ell, laplace": "probability",
        "ell, corrected": "probability",
    }
    REQUIRED: ClassVar[tuple[str, ...]] = ("Q_est", "drawn band", "ell, corrected")

    counts: Array
    chain: NutsDraws
    saddle: Saddle  # At ell*.
    laplace: Scan
    corrected: Scan
    mean_density: Array  # Q_est.
    draws: Draws
    seconds: dict[str, float]

    @classmethod
    def of(
        cls,
        counts: Array,
        grid: Grid,
        order: int,
        chain: NutsDraws,
        random_state: RandomState = 0,
    ) -> NutsComparison:
        """Run the backend, given a chain on the same model.

        Parameters
        ----------
        counts, grid, order
            As for `scan`.
        chain : NutsDraws
            A run of NUTS on those counts, under the default hyperprior.
        random_state : int or numpy.random.Generator, default 0
            The seed of the backend's draws.

        Returns
        -------
        NutsComparison
        """
        times = [time.perf_counter()]
        laplace = scan(counts, grid, order)
        peak = saddle(
            counts, grid, min(laplace.ell_star, _MAX_RELATIVE_ELL * grid.length), order
        )
        times.append(time.perf_counter())
        corrected = scan(counts, grid, order, method="corrected")
        mean_density = corrected.mean_density()
        times.append(time.perf_counter())
        draws = corrected.draws(min(chain.diagnostics.draws, 20_000), random_state)
        steps = (
            "backend: ell*, Q_cl and the posterior of ell",
            "backend: corrected evidence and Q_est",
            f"backend: {len(draws)} joint draws",
        )
        seconds = dict(zip(steps, np.diff([*times, time.perf_counter()]), strict=True))
        seconds[f"NUTS: {chain.diagnostics.draws} draws, with tuning"] = chain.seconds
        return cls(
            counts, chain, peak, laplace, corrected, mean_density, draws, seconds
        )

    def plot(self, figure: Figure | None = None, label: str = "x") -> Figure:
        """Plot the densities, their differences from NUTS, and the posterior of ell.

        Parameters
        ----------
        figure : matplotlib.figure.Figure, optional
            An empty figure to draw in. By default a new one.
        label : str, default "x"
            The name of the variable.

        Returns
        -------
        matplotlib.figure.Figure
        """
        return plot_comparison(self, figure, label)

    def _compute_one_loop_band(self) -> Array:
        grid = self.saddle.grid
        log_masses = np.log(grid.widths / grid.length) - self.saddle.field
        return compute_lognormal_band(log_masses, self.saddle.variance())

    def _compute_differences(self) -> list[Difference]:
        widths, judge = self.saddle.grid.widths, self.chain.judge
        one_loop = judge(
            self.saddle.density * widths,
            self._compute_one_loop_band(),
            self.laplace.quantile,
        ).differences
        corrected = judge(
            self.mean_density * widths,
            ell_quantile=self.corrected.quantile,
            mass_draws=self.draws.density * widths,
        ).differences
        return [
            *(
                method[key]
                for key in ("density", "band")
                for method in (one_loop, corrected)
            ),
            self._compute_peak_difference(),
            one_loop["ell"],
            corrected["ell"],
        ]

    @property
    def _scans(self) -> dict[str, Any]:
        return {"laplace": self.laplace, "corrected": self.corrected}

    @property
    def _cutoff(self) -> float:
        return self.laplace._cutoff

    @property
    def _length(self) -> float:
        return self.saddle.grid.length
