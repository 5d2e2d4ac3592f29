"""Judge the heaviest shared model's posterior mean and band by NUTS."""

import numpy as np
import nutpie
import pymc as pm

from pmfield.diagnostics.agreement import Agreement, NutsDraws, NutsReference
from pmfield.kernels.compile import Array
from pmfield.regression.contents import Contents
from pmfield.regression.engine.laws import BELOW
from pmfield.regression.engine.pymc_model import (
    HeaviestModel,
    build_model,
    get_heaviest_model,
)
from pmfield.regression.rows import Indices
from pmfield.validation import RandomState, as_whole_number

_ROW_COUNT, _BIN_COUNT = 8, 10
_BAND_LEVELS = 0.05, 0.95
_DRAW_COUNT = 4000  # Of the fit, so that their error is small beside the tolerance.


def check(contents: Contents, draws: int, random_state: RandomState) -> Agreement:
    draws = as_whole_number(draws, "draws", 100, 20_000)
    rng, heaviest = np.random.default_rng(random_state), get_heaviest_model(contents)
    x, rows = _choose_rows(contents, heaviest)
    with build_model(contents) as model:
        node = model["y"].owner
        pm.Deterministic("checked", node.op.dist_params(node)[0][rows].ravel())
    compiled = nutpie.compile_pymc_model(model, var_names=["checked"])
    run = NutsReference(compiled, "checked", None).sample(draws, rng)
    return judge_model(heaviest, x, run, rng)


def judge_model(
    heaviest: HeaviestModel, x: Array, run: NutsDraws, rng: np.random.Generator
) -> Agreement:
    """Compare the probabilities of some bins of y. `run` holds the predictors at `x`.

    The fit's band also allows for the uncertainty of the prior variances, which NUTS
    takes as given. So only the part of the chain's band outside it is a difference.
    """
    parts = heaviest.parts.values()
    estimate = np.vstack([part.compute(x) for part in parts]).T
    levels = np.tile(np.arange(1, _BIN_COUNT) / _BIN_COUNT, (len(x), 1))
    edges = levels[:, :0]
    if heaviest.smooth:
        edges = heaviest.create_laws(estimate).compute_quantiles(levels)
    seed = int(rng.integers(2**63))
    drawn = np.hstack([p.draw(x, _DRAW_COUNT, (seed, k)) for k, p in enumerate(parts)])
    sampled = run.mass.reshape(*run.mass.shape[:2], *estimate.shape)
    chain = NutsDraws(run.trace, _compute_masses(heaviest, sampled, edges), None)
    masses = _compute_masses(heaviest, drawn.transpose(2, 0, 1), edges)
    lower, upper = np.quantile(masses, _BAND_LEVELS, axis=0)
    chain_lower, chain_upper = np.quantile(chain.mass, _BAND_LEVELS, axis=(0, 1))
    band = np.maximum(lower, chain_lower), np.minimum(upper, chain_upper)
    return chain.judge(masses.mean(axis=0), band)


def _choose_rows(contents: Contents, heaviest: HeaviestModel) -> tuple[Array, Indices]:
    """Return rows that span the locations, with their indices in the PyMC model."""
    assert contents.rows is not None
    inference, x = contents.inference, contents.rows.x
    x = x[~np.isin(x[:, 0], inference.excluded_levels)]
    unrelated_levels = np.flatnonzero(inference.unrelated_probabilities == 1)
    rows = np.flatnonzero(~np.isin(x[:, 0], unrelated_levels))
    if not rows.size:
        raise ValueError(
            f"Each of the {unrelated_levels.size} groups has a fit of its own, so the "
            "shared model is unused. Check pmf.fit of each group's values."
        )
    first_part = next(iter(heaviest.parts.values()))
    rows = rows[first_part.compute(x[rows])[0].argsort(kind="stable")]
    rows = rows[((np.arange(_ROW_COUNT) + 0.5) / _ROW_COUNT * rows.size).astype(int)]
    return x[rows], rows


def _compute_masses(heaviest: HeaviestModel, predictors: Array, edges: Array) -> Array:
    """Map (..., rows, predictors) to the masses of every row's bins and atoms."""
    rows = predictors.reshape(-1, predictors.shape[-1])
    masses = heaviest.compute_masses(rows)
    if heaviest.smooth:
        edges = np.tile(edges, (len(rows) // len(edges), 1))
        bins = np.diff(
            heaviest.create_laws(rows).evaluate(edges, BELOW), prepend=0, append=1
        )
        masses = np.hstack([bins * (1 - masses.sum(axis=1, keepdims=True)), masses])
    return masses.reshape(*predictors.shape[:-2], -1)
