"""A fitted model's predictors as functions of the covariates, with their posterior."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from pmfield.inference.calibration import Calibration
from pmfield.kernels.compile import Array
from pmfield.regression.engine.design import Design, DesignBlock
from pmfield.regression.engine.features import Features
from pmfield.regression.engine.solver import Solution
from pmfield.regression.rows import Indices


@dataclass(frozen=True, eq=False)
class Predictors:
    """The dense coefficients deviate by d = z @ root, for a standard normal z.

    A level's deviate by their own z @ level_roots, less `coupling` @ d in the first
    large factor.
    """

    features: Features
    design: Design
    coefficients: Array
    root: Array
    level_roots: tuple[Array, ...]
    coupling: Array
    # (covariates, predictors): the variance of the effect of a factor's unseen level.
    level_variances: Array
    # The normal prior of each coefficient, as the evidence chose it.
    prior_means: Array
    prior_variances: Array

    def compute(self, x: Array) -> Array:
        """Return the posterior means, as (predictors, rows)."""
        return self.design.predict(self._build_block(x), self.coefficients)

    def compute_moments(self, x: Array) -> tuple[Array, list[Array]]:
        """Return the posterior means, and the variances of the first two predictors."""
        block = self._build_block(x)
        variances = [self._compute_variances(block, predictor) for predictor in (0, 1)]
        return self.design.predict(block, self.coefficients), variances

    def _compute_variances(self, block: DesignBlock, predictor: int) -> Array:
        design = self.design
        dense = block.dense * (design.columns[0] == predictor)[:, None]
        variances = np.zeros(dense.shape[1])
        for index, codes in enumerate(block.codes):
            is_used = design.factors[index].columns[0] == predictor
            values = block.factors[index] * is_used[:, None] * (codes >= 0)
            deviations = np.matvec(self.level_roots[index][codes], values.T)
            variances += (deviations**2).sum(axis=1)
            for column in np.flatnonzero(is_used) if index == 0 else ():
                dense -= self.coupling[codes, column].T * values[column]
        is_used = dense.any(axis=1)
        deviations = self.root[:, is_used] @ dense[is_used]
        return variances + np.einsum("kr,kr->r", deviations, deviations)

    def draw(self, x: Array, count: int, seed: tuple[int, ...]) -> Array:
        """Return (rows, predictors, count) draws. Those of one `seed` are joint."""
        block, design = self._build_block(x), self.design
        rng = np.random.default_rng([*seed, 0])
        deviations = rng.standard_normal((count, len(self.root))) @ self.root
        result = design.predict(block, self.coefficients).T[..., None].repeat(count, -1)
        for predictor, span in design.spans:
            result[:, predictor] += (deviations[:, span] @ block.dense[span]).T
        for index, factor in enumerate(design.factors):
            for row, level in enumerate(block.codes[index].tolist()):
                if level < 0:
                    continue
                root = self.level_roots[index][level]
                rng = np.random.default_rng([*seed, 1 + index, level])
                effects = root.T @ rng.standard_normal((len(root), count))
                if index == 0:
                    effects -= self.coupling[level] @ deviations.T
                effects *= block.factors[index][:, row, None]
                np.add.at(result[row], factor.columns[0], effects)
        return result

    def draw_deviations(self, count: int) -> Array:
        """Return 2 * `count` deviations of all the coefficients, in opposite pairs."""
        rng = np.random.default_rng(0)
        parts = [rng.standard_normal((count, len(self.root))) @ self.root]
        for roots in self.level_roots:
            effects = roots.mT @ rng.standard_normal((*roots.shape[:2], count))
            if len(parts) == 1:
                effects -= self.coupling @ parts[0].T
            parts.append(effects.T.reshape(count, -1))
        return np.vstack([deviations := np.hstack(parts), -deviations])

    def _build_block(self, x: Array) -> DesignBlock:
        values = self.features.evaluate(x)
        return self.design.build_block(values, np.arange(len(values)), x)


def extract_predictors(
    solution: Solution, features: Features, calibration: Calibration
) -> Predictors:
    """Keep only the features that `solution` uses.

    The covariance is Laplace's, plus that from averaging over each term's hyperprior.
    """
    design, factorization = solution.design, solution.factorization
    variances = factorization.variances
    extra = np.maximum(
        solution.shrinkage.draw_variances[solution.active] - variances, 0
    )
    dense_extra, level_extras = design.split(extra)
    root = factorization.dense.inverse_root
    covariance = root.T @ root
    # The other coefficients follow each one by their regression on it.
    directions = covariance * (dense_extra**0.5 / covariance.diagonal())[:, None]
    root = linalg.qr(np.vstack([root, directions]), mode="r")[0][: len(root)]
    level_roots = [
        np.linalg.cholesky(inverse + part.T[:, None] * np.eye(len(part)), upper=True)
        for inverse, part in zip(factorization.inverses, level_extras, strict=True)
    ]

    def renumber(columns: Indices) -> Indices:
        return np.vstack([columns[0], design.features.searchsorted(columns[1:])])

    factors = tuple(f._replace(columns=renumber(f.columns)) for f in design.factors)
    return Predictors(
        features.select(design.features),
        replace(design, columns=renumber(design.columns), factors=factors),
        solution.coefficients[solution.active],
        calibration.inflate(root * np.sign(root.diagonal())[:, None]),
        tuple(map(calibration.inflate, level_roots)),
        factorization.coupling,
        _compute_level_variances(solution, features),
        solution.prior_means[solution.active],
        solution.variances[solution.active],
    )


def _compute_level_variances(solution: Solution, features: Features) -> Array:
    """Add up the prior variances of the terms of each factor, over the covariates."""
    result = np.zeros((len(features.columns), solution.design.predictor_count))
    shrinkage = solution.shrinkage
    variances = shrinkage.probabilities * shrinkage.sizes**2
    for t, term in enumerate(solution.candidates.terms):
        for covariate in term.effect.covariates if variances[t] else ():
            if level_count := features.columns[covariate].level_count:
                shares = term.spectra.mean(axis=1) / (level_count - (term.factor < 0))
                span = solution.candidates.get_span(t)
                if term.is_fixed:  # Nothing was learned about its size.
                    shares = (
                        solution.coefficients[span] ** 2 / level_count / variances[t]
                    )
                predictors = solution.candidates.predictors[span]
                np.add.at(result[covariate], predictors, variances[t] * shares)
    return result
