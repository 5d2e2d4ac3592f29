"""One real data set, fitted by the backend and by NUTS."""

import pandas as pd
from matplotlib.figure import Figure

import pmfield as pmf
from comparisons.datasets import DATASETS
from comparisons.report import Criterion, Report


def run(
    quick: bool, seed: int, data: str, cells: int, order: int, periodic: bool
) -> Report:
    dataset = DATASETS[data]
    x, grid = dataset.values(), pmf.Grid(dataset.lower, dataset.upper, cells, periodic)
    title = (
        f"{data}: N = {len(x)}, {cells} cells from {grid.lower:g} to {grid.upper:g}, "
        f"order {order}, {'periodic' if periodic else 'open'}"
    )
    print(
        f"{title}\nFitting both ways. A first run also compiles the kernels.",
        flush=True,
    )
    # The first call loads the backend's kernels, which should not count as its time.
    pmf.scan(grid.counts(x), grid, order, "corrected").draws(10)
    result = pmf.compare_with_nuts(
        x,
        grid,
        order,
        draws=1000 if quick else 5000,
        random_state=seed,
        progress_bar=True,
    )
    tables = {
        "run_times": pd.DataFrame(result.seconds.items(), columns=["step", "seconds"])
    }
    failures = result.chain.diagnostics.failures
    criteria = [Criterion("diagnostics that the chain fails", len(failures), at_most=0)]
    if not failures:
        tables = {
            "distance_from_NUTS": result.distances,
            "posterior_of_ell": result.ells,
        } | tables
        statement = f"answers beyond tolerance ({'; '.join(result.REQUIRED)})"
        criteria.append(Criterion(statement, len(result.beyond_tolerance), at_most=0))
    figure = result.plot(Figure((12, 3.4), layout="constrained"), dataset.label)
    figure.suptitle(title, fontsize=10)
    return Report("hmc", tables, {"hmc": figure}, criteria, [title, *result.summary])
