"""Effects: which covariate, or pair of covariates, changes which aspect of y."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from pmfield.regression.covariates import Covariates
from pmfield.regression.interface import ASPECTS, Aspect, Effect, Inference

type Terms = Hashable | Sequence[Hashable] | Mapping[Any, str | Sequence[str]] | None


def parse_included(terms: Terms, covariates: Covariates) -> frozenset[Effect]:
    """Return the effects that `include` names. The default aspect is the location."""
    return frozenset(
        Effect(indices, aspect)
        for term, aspects in _list_terms(terms, covariates, "include")
        for indices in _find_indices(term, covariates, "include")
        for aspect in aspects or ("location",)
    )


def parse_excluded(terms: Terms, covariates: Covariates) -> frozenset[Effect]:
    """Return the effects that `exclude` names, with every pair that contains one."""
    others = range(len(covariates.items))
    return frozenset(
        Effect(superset, aspect)
        for term, aspects in _list_terms(terms, covariates, "exclude")
        for indices in _find_indices(term, covariates, "exclude")
        for superset in {tuple(sorted({*indices, k})) for k in others}
        for aspect in aspects or ASPECTS
        if len(superset) <= 2
    )


def _list_terms(
    terms: Terms, covariates: Covariates, parameter: str
) -> list[tuple[Any, tuple[Aspect, ...]]]:
    """Return each term with its stated aspects. None stands for every covariate."""
    if isinstance(terms, Mapping):
        return [(term, _as_aspects(names, parameter)) for term, names in terms.items()]
    if terms is None:
        return []
    is_pair = isinstance(terms, tuple) and not set(terms) <= set(ASPECTS)
    is_single = is_pair or isinstance(terms, str) or not isinstance(terms, Iterable)
    entries: Any = [terms] if is_single else terms
    return [
        (None, (term,))
        if term in ASPECTS and term not in covariates.names
        else (term, ())
        for term in entries
    ]


def _as_aspects(names: Any, parameter: str) -> tuple[Aspect, ...]:
    aspects = tuple(np.atleast_1d(names).tolist())
    if unknown := [name for name in aspects if name not in ASPECTS]:
        raise ValueError(f"{parameter} names {unknown}, but the aspects are {ASPECTS}.")
    return aspects


def _find_indices(
    term: Any, covariates: Covariates, parameter: str
) -> list[tuple[int, ...]]:
    indices = range(len(covariates.items))
    if term is None:
        return [(k,) for k in indices]
    if term == "interactions" and term not in covariates.names:
        return list(combinations(indices, 2))
    names = term if isinstance(term, tuple | list) else [term]
    distinct = sorted({covariates.get_index(name, parameter) for name in names})
    if not 1 <= len(distinct) == len(names) <= 2:
        raise ValueError(
            f"A term of {parameter} is one covariate or a pair of them, not {term!r}."
        )
    return [tuple(distinct)]


def name_term(indices: tuple[int, ...], covariates: Covariates) -> str:
    return " × ".join(covariates.items[k].name for k in indices)


def tabulate_effects(inference: Inference, covariates: Covariates) -> pd.DataFrame:
    """Return a row for each covariate, and for each pair that was considered."""
    terms = {effect.covariates for effect in inference.effects}
    terms |= {(k,) for k in range(len(covariates.items))}
    ordered = sorted(terms, key=lambda indices: (len(indices), indices))
    has_atoms = any(effect.aspect == "atoms" for effect in inference.effects)
    columns = {
        aspect: [inference.effects.get(Effect(term, aspect), 0.0) for term in ordered]
        for aspect in ASPECTS
        if has_atoms or aspect != "atoms"
    }
    names = [name_term(term, covariates) for term in ordered]
    return pd.DataFrame(columns, pd.Index(names, name="term"))


def compute_dependence(inference: Inference) -> dict[str, float]:
    """Divide the probability of an effect among the values of `dependence`."""
    location, scale = (_compute_union(inference, (a,)) for a in ("location", "scale"))
    shape, change = (
        _compute_union(inference, ASPECTS[2:]),
        1 - inference.null_probability,
    )
    # If the shape is constant, then the location or the scale must change.
    both = max(location + scale - 1, 0.0)
    weights = np.array([location - both, scale - both, both]).clip(1e-300)
    names = "location", "spread", "location and spread"
    probabilities = change * (1 - shape) * weights / weights.sum()
    return {
        "none": inference.null_probability,
        **dict(zip(names, probabilities.tolist(), strict=True)),
        "shape": change * shape,
    }


def compute_relations(inference: Inference) -> dict[str, float]:
    """Divide the probability of an effect among the values of `relations`."""
    change = 1 - inference.null_probability
    separate = np.sort(inference.unrelated_probabilities).clip(max=change)
    shape = max(
        change * _compute_union(inference, ASPECTS[2:]), separate.max(initial=0)
    )
    # No two groups are related if all but one of them are unrelated to the rest.
    unrelated = float(separate[1]) if separate.size > 1 else 0.0
    return {
        "identical": inference.null_probability,
        "shifted and scaled": float(change - shape),
        "related": float(shape - unrelated),
        "unrelated": unrelated,
    }


def _compute_union(inference: Inference, aspects: Sequence[Aspect]) -> float:
    """Return the probability that any of `aspects` changes, given some effect.

    The effects are taken to be independent.
    """
    marginals = [
        p for effect, p in inference.effects.items() if effect.aspect in aspects
    ]
    change = max(1 - inference.null_probability, 1e-300)
    return float(1 - np.prod(1 - np.minimum(marginals, change) / change))
