"""Export a fit as xarray objects."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from pmfield.core.density import NAMED_SUMMARIES
from pmfield.core.draws import Draws
from pmfield.kernels.compile import Array
from pmfield.kernels.search.scans import HyperparameterGrid, ScanPlan
from pmfield.univariate.components import Component
from pmfield.univariate.contents import Contents
from pmfield.univariate.posterior import FieldPosterior

CHAIN_COUNT = 4
_PROFILE_POINT_COUNT = 25
# Further out in a tail, draws of the density underflow and spoil ArviZ's diagnostics.
_MIN_TAIL_PROBABILITY = 1e-4


def tabulate_components(posterior: FieldPosterior) -> xr.Dataset:
    log_joints = posterior.log_joints
    weights = np.exp(log_joints - np.logaddexp.reduce(log_joints))
    return _build_table(
        list(posterior.components), weight=weights, log_joint=log_joints
    )


def profile_evidence(posterior: FieldPosterior, name: str) -> xr.Dataset:
    """Solve one model again, on a finer and wider grid of ell than its fit needed."""
    names = list(dict.fromkeys(c.model.name for c in posterior.components))
    if name not in names:
        raise ValueError(f"model must be one of {names}, not {name!r}.")
    components = [c for c in posterior.components if c.model.name == name]
    best = max(components, key=lambda component: component.log_weight)
    # The grid also spans the prior variances at which a field begins to matter.
    margin = 2 + best.model.prior.order
    lowest = max(best.log_prior_variance, -np.log(posterior.size) - 3) - margin
    highest = max(best.log_prior_variance, -2) + margin
    log_variances = np.linspace(lowest, highest, _PROFILE_POINT_COUNT)
    grid = HyperparameterGrid(log_variances, np.zeros(_PROFILE_POINT_COUNT))
    start_index = _PROFILE_POINT_COUNT // 2
    plan = ScanPlan(grid, start_index, best.log_density, -np.inf, np.inf, False)
    solutions = zip(*posterior.get_solver(best).scan(best.model, plan), strict=True)
    profile = [
        Component(best.model, log_variances[index], 0.0, row[0], row[1], row[2:])
        for index, row in solutions
    ]
    return _build_table(profile[::-1])


def _build_table(components: Sequence[Component], **extra_columns: Array) -> xr.Dataset:
    log_likelihoods = np.array([c.penalized_log_likelihood for c in components])
    columns = {
        "model": [c.model.name for c in components],
        "order": [c.model.prior.order for c in components],
        "ell": [c.ell for c in components],
        "relative_ell": [c.relative_ell for c in components],
        "misfit": log_likelihoods.max() - log_likelihoods,  # Kinetic and data terms.
        "occam": [c.occam for c in components],
        **extra_columns,
    }
    return xr.Dataset({name: ("component", values) for name, values in columns.items()})


def build_datatree(contents: Contents, chains: list[Draws]) -> xr.DataTree:
    curve, grid = contents.curve, chains[0].grid
    x, bounds = grid.support.wrap(grid.centers), np.array(curve.support())
    x = x[np.minimum(curve.cdf(x), curve.sf(x)) > _MIN_TAIL_PROBABILITY]
    x = np.union1d(x, bounds[curve.pdf(bounds) > 1e-6 * curve.pdf(x).max()])
    posterior = xr.Dataset(
        {"density": (("chain", "draw", "x"), [chain.pdf(x) for chain in chains])},
        {"chain": np.arange(len(chains)), "draw": np.arange(len(chains[0])), "x": x},
        {"inference_library": "pmfield", "sample_dims": ["chain", "draw"]},
    )
    for name, func in NAMED_SUMMARIES.items():
        posterior[name] = ("chain", "draw"), [c.summary(func).draws for c in chains]
    if np.isfinite(ells := np.array([chain.ell for chain in chains])).all():
        posterior["ell"] = ("chain", "draw"), ells
    rows = contents.observations.rows
    observed = xr.Dataset(
        {
            name: ("row", getattr(rows, name).copy())
            for name in ("lower", "upper", "counts", "noise")
        }
    )
    return xr.DataTree.from_dict({"posterior": posterior, "observed_data": observed})
