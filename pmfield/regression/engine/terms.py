"""The candidate terms of a model, and the hyperprior on their size and smoothness.

A model has several predictors, such as location and log scale. Each is a sum of
coefficients times products of two features. A term is a set of coefficients that share
a hyperprior, under which it may be absent.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from pmfield.kernels.compile import Array
from pmfield.kernels.regression.shrinkage import Hyperpriors
from pmfield.regression.engine.features import MAX_DENSE_LEVELS, Features
from pmfield.regression.interface import Aspect, Effect, Options
from pmfield.regression.rows import Indices

type Shapes = tuple[tuple[float, float], ...]

# A shape (corner, power) gives the feature of rank k a variance in proportion to
# 1 / (1 + (k / corner) ** power). A smoothing spline has power 4.
_CURVES = (
    (1, 3),
    (1, 5),
    (1, 9),
    (1, 30),
    (2, 7),
    (3.2, 8),
    (5, 8),
    (8, 6),
    (14, 6),
    (28, 6),
)
_SURFACES = ((1, 8), (1.5, 4), (3, 5))
FIELD_SHAPES = ((1, 2), (3, 6), (6, 4), (12, 4))
_VARYING_FIELD_SHAPES = ((1.5, 4), (4, 3))
_FLAT: Shapes = ()
# A term with many coefficients and one spectrum shows its size precisely.
_SIZE_COUNT, _FINE_SIZE_COUNT = 12, 40
# A factor gets the second too, over its number of differences: few show no size.
_DRAW_POWER, _EXTRA_DRAW_POWER = 0.3, 0.25
_MAX_PAIR_COLUMNS = 250
_PAIR_FEATURE_BUDGET = 64  # Of all the covariates together.
_UNPOOLED_SIZE = 30.0  # In multiples of the greatest plausible size.


class Role(NamedTuple):
    """Predictors that change together, and their prior."""

    predictors: tuple[int, ...]
    aspect: Aspect
    sizes: tuple[float, float]  # The plausible root mean square of an effect.
    presence: float  # The prior probability that a given covariate has an effect.
    max_rank: int = 12  # Of a curve's features.
    pair_rank: int = 0  # The same in an interaction. 0 for none.
    is_field: bool = False  # Whether the predictors are in order of roughness.
    is_primary: bool = False  # Whether an undetected effect must widen the intervals.


class Term(NamedTuple):
    """With a `factor`, it has one column, with a coefficient for each level."""

    effect: Effect  # It has no covariates if the term is a constant.
    columns: Indices  # (3, columns): the predictor and the two features of each.
    spectra: Array  # (coefficients, spectra): their variances for a size of 1.
    sizes: tuple[float, float]
    presence: float
    factor: int = -1
    is_primary: bool = False
    # Whether the hyperprior is replaced by a variance of sizes[1] ** 2 * spectra.
    is_fixed: bool = False


def create_constant(
    predictors: Sequence[int],
    sizes: tuple[float, float] | float,
    presence: float = 1.0,
    shapes: Shapes = _FLAT,
) -> Term:
    """Return an intercept for each predictor. A single size is a fixed prior sd."""
    columns = np.outer([1, 0, 0], predictors)
    spectra = _get_spectra(tuple(range(1, len(predictors) + 1)), shapes)
    if isinstance(sizes, tuple):
        return Term(Effect((), "shape"), columns, spectra, sizes, presence)
    return Term(Effect((), "shape"), columns, spectra, (sizes, sizes), 1, is_fixed=True)


@cache
def _get_spectra(ranks: tuple[int, ...], shapes: Shapes) -> Array:
    if not shapes:
        return np.ones((len(ranks), 1))
    corners, powers = np.array([s for s in shapes if s[0] <= max(ranks)]).T
    shares = 1 / (1 + (np.array(ranks)[:, None] / corners) ** powers)
    return shares / shares.sum(axis=0)


class _Basis(NamedTuple):
    covariate: int
    features: Indices
    spectra: Array
    factor: int = -1


def _list_bases(features: Features, max_rank: int, shapes: Shapes) -> Iterator[_Basis]:
    """Yield the features of each table up to `max_rank`, and then each large factor."""
    for table, start in zip(features.tables, features.starts, strict=False):
        ranks = np.arange(len(table.values)) // (1 + (table.kind == "cycle")) + 1
        is_smooth = table.kind in ("curve", "cycle")
        ranks = ranks[ranks <= max_rank] if is_smooth else ranks
        spectra = _get_spectra(tuple(ranks.tolist()), shapes if is_smooth else _FLAT)
        if table.kind != "single" or shapes is not _SURFACES:
            yield _Basis(table.covariate, start + np.arange(ranks.size), spectra)
    for index, column in enumerate(features.columns):
        if column.level_count > MAX_DENSE_LEVELS:
            spectra = np.ones((column.level_count, 1))
            yield _Basis(index, np.zeros(1, np.intp), spectra, index)


def list_terms(features: Features, role: Role, options: Options) -> list[Term]:
    """Return the main effects and the interactions that `role` may have."""
    constant = _Basis(-1, np.zeros(1, np.intp), np.ones((1, 1)))
    count = len(features.columns)
    shapes = _SURFACES if role.is_field else _CURVES
    pairs = [
        (basis, constant) for basis in _list_bases(features, role.max_rank, shapes)
    ]
    rank = max(min(role.pair_rank, _PAIR_FEATURE_BUDGET // count), 1)
    if role.pair_rank or any(e.aspect == role.aspect for e in options.included):
        pairs += combinations(_list_bases(features, rank, _SURFACES), 2)

    terms, seen = [], set()
    for first, second in pairs:
        is_pair = second is not constant
        covariates = {first.covariate, second.covariate} - {-1}
        effect = Effect(tuple(sorted(covariates)), role.aspect)
        # A step or a further line is not forced, and has lower odds than the curve.
        is_extra = effect in seen
        seen.add(effect)
        is_forced = effect in options.included and not is_extra
        is_small = first.features.size * second.features.size <= _MAX_PAIR_COLUMNS
        is_allowed = not is_pair or (role.pair_rank and is_small)
        if effect in options.excluded or not (is_forced or is_allowed):
            continue
        if is_pair and first.factor >= 0:  # The two factors have too many combinations.
            continue
        if not is_forced and any(
            Effect((index,), role.aspect) in options.excluded for index in covariates
        ):
            continue
        # Among many covariates, each is less likely to matter.
        presence = role.presence * (2 + 1 / count) / 3
        presence /= 2 * count if is_pair else 1 + is_extra
        is_primary = role.is_primary and not (is_pair or is_extra)
        is_unpooled = (
            is_primary
            and not options.pooling
            and features.columns[first.covariate].level_count > 0
        )
        size = _UNPOOLED_SIZE * role.sizes[1]
        for columns, spectra in _multiply_bases(role, first, second):
            terms.append(
                Term(
                    effect,
                    columns,
                    spectra,
                    (size, size) if is_unpooled else role.sizes,
                    1.0 if is_forced or is_unpooled else presence,
                    max(first.factor, second.factor),
                    is_primary,
                    is_unpooled,
                )
            )
    return terms


def _multiply_bases(
    role: Role, first: _Basis, second: _Basis
) -> Iterator[tuple[Indices, Array]]:
    """Yield the columns and spectra of one term, or of several for a large factor."""
    if max(first.factor, second.factor) >= 0:
        spectra = second.spectra if second.factor >= 0 else first.spectra
        # A level has few rows, so it gets only the leading predictors and features.
        for predictor in role.predictors[: 4 if role.is_field else None]:
            for feature in first.features[:2]:
                yield np.array([[predictor], [feature], [0]]), spectra
        return
    ranks = tuple(range(1, len(role.predictors) + 1))
    spectra = _get_spectra(ranks, _VARYING_FIELD_SHAPES if role.is_field else _FLAT)
    for other in (first.spectra, second.spectra):
        products = spectra[:, None, :, None] * other[:, None]
        spectra = products.reshape(len(spectra) * len(other), -1)
    columns = np.empty((3, len(ranks), first.features.size, second.features.size), int)
    columns[0], columns[1] = (
        np.reshape(role.predictors, (-1, 1, 1)),
        first.features[:, None],
    )
    columns[2] = second.features
    yield columns.reshape(3, -1), spectra


def build_hyperpriors(terms: Sequence[Term], covariate_count: int) -> Hyperpriors:
    """An effect that the data cannot detect may still exist, so intervals allow for it.

    Draws include each primary term more often than the evidence would, and favour its
    larger sizes. With many covariates they do so less, since the allowances add up.
    """
    allowances = np.array([term.is_primary for term in terms]) / covariate_count**0.5
    spectrum_counts = np.array([term.spectra.shape[1] for term in terms])
    lengths = np.array([len(term.spectra) for term in terms])
    is_precise = (spectrum_counts == 1) & (lengths > 8)
    extra_powers = (spectrum_counts == 1) * _EXTRA_DRAW_POWER / lengths
    return Hyperpriors(
        np.append(0, lengths.cumsum()),
        np.concatenate([term.spectra.ravel() for term in terms]),
        np.append(0, (lengths * spectrum_counts).cumsum()),
        spectrum_counts,
        np.where(is_precise, _FINE_SIZE_COUNT, _SIZE_COUNT),
        np.array([term.sizes for term in terms], float),
        np.array([term.presence for term in terms], float),
        allowances,
        allowances * (_DRAW_POWER + extra_powers),
    )
