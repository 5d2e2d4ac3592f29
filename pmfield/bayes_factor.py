"""The Bayes factor for two samples sharing one distribution."""

import math

import numpy as np

from pmfield.core.atoms import find_nearest
from pmfield.data.latent_rows import LatentRows
from pmfield.data.likelihood_kinds import Normal
from pmfield.data.observations import Observations
from pmfield.inference.averaging import compute_log_evidence
from pmfield.kernels.compile import Array
from pmfield.regression.engine.association import compare_frequencies
from pmfield.results.compare import as_numeric_fits
from pmfield.results.dated import DatedFit
from pmfield.results.fit import Fit
from pmfield.univariate.inference import infer_posterior
from pmfield.univariate.point_masses import compute_atom_log_evidence

# Each value that is compared adds an Occam term, and many would hide any difference.
_COMPARED_VALUE_COUNT = 3


def log_bayes_factor(first: Fit | DatedFit, second: Fit | DatedFit) -> float:
    """Return the log Bayes factor for one shared distribution, against one for each.

    Samples with atoms are compared by the ranks and the commonest of their recorded
    values, because each fit has divided its own ties between atoms and a curve.

    Parameters
    ----------
    first, second
        Fits with the same bounds and settings, and without a `reference`.

    Returns
    -------
    float
        Positive if the two samples seem to share a distribution.

    Examples
    --------
    >>> x, y = np.random.default_rng(0).normal(size=(2, 300))
    >>> [pmf.log_bayes_factor(pmf.fit(x), pmf.fit(z)) > 0 for z in (y, y + 1)]
    [True, False]
    """
    fits = as_numeric_fits(first, second)
    one, other = (fit.contents for fit in fits)
    support, settings = one.posterior.grid.support, one.settings
    if support != other.posterior.grid.support or settings != other.settings:
        raise ValueError("The two fits must have the same bounds and settings.")
    samples = one.observations, other.observations
    if settings.has_reference or not all(sample.size for sample in samples):
        raise ValueError(
            "The two fits must have data, and no reference density. A fit that was "
            "saved with include_rows=False has none."
        )
    has_atoms = any(fit.atoms.values.size for fit in fits)
    if has_atoms and all(s.is_complete and not s.measured.noise.any() for s in samples):
        counts = _count_recorded_values(fits)
        log_factors = np.array(
            [-compare_frequencies(counts), _compare_commonest_values(counts, samples)]
        )
        return math.log(log_factors.size) - compute_log_evidence(-log_factors)
    # All three evidences are computed again, as a saved fit may have had other priors.
    pooled = samples[0].pool_with(samples[1])
    latents = _pool_latent_rows(one.latent, other.latent)
    shared, *separate = (
        infer_posterior(
            sample, support, settings, None, pooled, None, rows
        ).log_evidence
        for sample, rows in zip((pooled, *samples), latents, strict=True)
    )
    log_factor = float(shared - sum(separate))
    if has_atoms:
        log_factor += _compare_commonest_values(_count_recorded_values(fits), samples)
    return log_factor


def _pool_latent_rows(
    first: LatentRows | None, second: LatentRows | None
) -> list[LatentRows | None]:
    """Return the pooled rows and those of each fit, if both fits have latent values."""
    if first and second:
        pooled = first.pool_with(second)
        if first.null is not None and first.null == second.null:
            return [pooled._replace(null=first.null), first, second]
        return [pooled, first._replace(null=None), second._replace(null=None)]
    rows = first or second
    # The observations of a fit describe normal errors exactly.
    if rows and (rows.selection or not isinstance(rows.likelihoods.kind, Normal)):
        raise ValueError("The two fits must have the same kind of likelihood.")
    return [None, None, None]


def _count_recorded_values(fits: list[Fit]) -> Array:
    """Return each fit's counts of the sorted distinct values, as (2, K)."""
    samples = []
    for fit in fits:
        tie_model, exact = fit.contents.tie_model, fit.contents.observations.exact
        if tie_model.values.size:
            values, counts = tie_model.values, tie_model.weighted_counts
        else:
            values, counts = (exact.lower + exact.upper) / 2, exact.counts
        samples.append((values, counts))
    (values, counts), (others, other_counts) = samples
    if values.size:  # The fits may write one value with different roundoff.
        index, is_same = find_nearest(values, others)
        others = np.where(is_same, values[index], others)
    distinct, index = np.unique_inverse(np.r_[values, others])
    return np.array(
        [
            np.bincount(index[: values.size], counts, distinct.size),
            np.bincount(index[values.size :], other_counts, distinct.size),
        ]
    )


def _compare_commonest_values(
    counts: Array, samples: tuple[Observations, ...]
) -> float:
    """Return the log Bayes factor for equal probabilities of the commonest values.

    They are chosen on the pooled counts, so the choice favours neither hypothesis.
    """
    pooled = counts.sum(axis=0)
    chosen = np.argsort(-pooled, kind="stable")[:_COMPARED_VALUE_COUNT]
    chosen_counts = counts[:, chosen[pooled[chosen] >= pooled.max() / 10]]
    totals = counts.sum(axis=1)
    totals += [sample.intervals.counts.sum() for sample in samples]
    other_counts = np.maximum(totals - chosen_counts.sum(axis=1), 0.0)
    shared = compute_atom_log_evidence(chosen_counts.sum(axis=0), other_counts.sum())
    separate = map(compute_atom_log_evidence, chosen_counts, other_counts, strict=True)
    return shared - sum(separate)
