"""The heaviest shared model of a regression, as a PyMC model."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.raise_op import Assert
from pytensor.tensor import TensorVariable

from pmfield.inference.arrow import ArrowFactorization, ArrowMatrix
from pmfield.kernels.compile import Array
from pmfield.kernels.regression.components import COMPONENT_SIZE
from pmfield.regression.contents import Contents
from pmfield.regression.covariates import Covariates
from pmfield.regression.engine.atoms import PointMasses
from pmfield.regression.engine.data import RowLikelihood
from pmfield.regression.engine.distribution import SharedDistribution
from pmfield.regression.engine.groups import GroupDistribution
from pmfield.regression.engine.laws import RowLaws, SmoothModel
from pmfield.regression.engine.mixture import LawMixture
from pmfield.regression.engine.predictors import Predictors
from pmfield.regression.engine.pymc_laws import build_quadrature, integrate_laws
from pmfield.regression.engine.recording import Cells, Observed
from pmfield.regression.engine.shared import SAMPLE_SIZE, SharedFitter
from pmfield.regression.engine.stages import Stages
from pmfield.regression.interface import Options
from pmfield.regression.rows import MemorySource, RowBlock

_COMPONENT_NAMES = "log_odds", "offset", "log_scale", "skew", "tail"
_MIN_PRIOR_VARIANCE = 1e-12  # A narrower prior is below the roundoff of the mode.


class HeaviestModel(NamedTuple):
    """A row's predictors are those of each of `parts`, in order."""

    smooth: SmoothModel | None  # None if the point masses hold all the probability.
    point_masses: PointMasses | None

    @property
    def parts(self) -> dict[str, Predictors]:
        atoms = self.point_masses.predictors if self.point_masses else None
        base, field = (
            (self.smooth.base, self.smooth.field) if self.smooth else [None] * 2
        )
        parts = {"base": base, "field": field, "atoms": atoms}
        return {name: part for name, part in parts.items() if part is not None}

    def split(self, predictors: Any) -> dict[str, Any]:
        """Divide an array or a tensor of (predictors, rows) among the parts."""
        columns, start = {}, 0
        for name, part in self.parts.items():
            columns[name] = predictors[start : start + part.design.predictor_count]
            start += part.design.predictor_count
        return columns

    def create_laws(self, predictors: Array) -> LawMixture:
        """Return each row's smooth law, from (rows, predictors)."""
        smooth, columns = self.smooth, self.split(predictors.T)
        assert smooth is not None
        laws = RowLaws(
            smooth.axis,
            smooth.support,
            smooth.contamination,
            columns["base"],
            columns.get("field"),
        )
        return LawMixture([laws], np.ones(1), smooth.support)

    def compute_masses(self, predictors: Array) -> Array:
        """Return the (rows, point masses) probabilities, from (rows, predictors)."""
        if self.point_masses is None:
            return np.empty((len(predictors), 0))
        return self.point_masses.compute_masses(self.split(predictors.T)["atoms"])


def get_heaviest_model(contents: Contents) -> HeaviestModel:
    shared: Any = contents.inference.distribution
    shared = shared.shared if isinstance(shared, GroupDistribution) else shared
    assert isinstance(shared, SharedDistribution)
    if shared.point_masses and shared.point_masses.is_exhaustive:
        return HeaviestModel(None, shared.point_masses)
    if not shared.models:
        raise ValueError(
            f"There is no model of location and scale to build in PyMC, because "
            f"{contents.name} has too few distinct values outside its point masses."
        )
    index = int(shared.weights[:-1].argmax())
    model = replace(shared.models[index], predictive_weight=0.0)
    return HeaviestModel(model, shared.point_masses)


def build_model(contents: Contents) -> pm.Model:
    """Return the model, with the prior variances that the evidence chose."""
    heaviest = get_heaviest_model(contents)
    rows, stages = restore_stages(contents, heaviest)
    likelihoods = _prepare_likelihoods(heaviest.smooth, stages, rows)
    with pm.Model(coords={"row": np.arange(len(rows.x))}, model=None) as model:
        parts = [
            _add_predictors(name, part, likelihoods[name], rows.x, contents.covariates)
            for name, part in heaviest.parts.items()
        ]
        if heaviest.smooth:
            location = pm.Deterministic("location", parts[0][0], dims="row")
            log_scale = pm.Deterministic("log_scale", parts[0][1], dims="row")
            parts[:1] = location[None], log_scale[None], parts[0][2:]
        ends = np.array([rows.lower, rows.upper])
        values = np.nan_to_num(np.where(np.isinf(ends), ends[::-1], ends).mean(axis=0))
        compute_logs = partial(
            _compute_log_likelihoods,
            heaviest,
            stages.observe(rows),
            rows.x,
            likelihoods["base"].blur if heaviest.smooth else 0.0,
        )
        # The rows' cells and limits stand for the values, so other values have none.
        require = Assert("The likelihood of y is defined only at the fitted rows.")
        pm.CustomDist(
            "y",
            pt.concatenate(parts).T,
            logp=lambda y, p: require(compute_logs(p.T), pt.eq(y, values).all()),
            random=partial(_draw_responses, heaviest),
            signature="(predictor)->()",
            observed=values,
            dims="row",
        )
    return model


def restore_stages(
    contents: Contents, heaviest: HeaviestModel
) -> tuple[RowBlock, Stages]:
    """Return the rows that the shared models were fitted to, and their likelihood."""
    rows, inference = contents.rows, contents.inference
    assert rows is not None
    if len(rows.x) > SAMPLE_SIZE:
        raise ValueError(
            f"to_pymc and check take at most {SAMPLE_SIZE} rows, but this result holds "
            f"{len(rows.x)}. Fit a random sample of them."
        )
    fitter = SharedFitter(
        MemorySource(rows),
        contents.covariates.columns,
        contents.support,
        Options(inference.ties, autocorrelation_time=inference.autocorrelation_time),
        inference.excluded_levels,
    )
    return fitter.sample, replace(fitter.stages, point_masses=heaviest.point_masses)


def _prepare_likelihoods(
    smooth: SmoothModel | None, stages: Stages, rows: RowBlock
) -> dict[str, Any]:
    """Return the likelihood with which the engine fitted each part."""
    likelihoods: dict[str, RowLikelihood] = {}
    if smooth:
        likelihoods["base"] = stages.prepare_base(
            smooth.axis, smooth.contamination, rows
        )
    if smooth and smooth.field:
        size = smooth.field.design.predictor_count
        base = replace(smooth, field=None)
        likelihoods["field"] = stages.prepare_field(base, size, rows)
    if atoms := stages.point_masses:
        likelihoods["atoms"] = stages.prepare_categories(atoms.basis, smooth, rows)
    return likelihoods


class Whitening(Transform):
    """Maps coefficients to a scale on which their posterior is near standard normal.

    They are `mode` + `scales` * z + z[:dense count] @ `root`. The dense coefficients
    are first, and their `scales` are 0. So the cost is linear in a factor's levels.
    """

    name = "whitened"
    ndim_supp = 0

    def __init__(self, mode: Array, root: Array, scales: Array) -> None:
        self.mode, self.root, self.scales = mode, root, scales

    def backward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        dense = value[..., : len(self.root)]
        return self.mode + self.scales * value + pt.dot(dense, self.root)

    def forward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        count, deviations = len(self.root), value - self.mode
        dense = pt.dot(deviations[..., :count], np.linalg.inv(self.root[:, :count]))
        levels = (deviations - pt.dot(dense, self.root))[..., count:]
        return pt.concatenate([dense, levels / self.scales[count:]], axis=-1)

    def log_jac_det(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        count = len(self.root)
        total = np.linalg.slogdet(self.root[:, :count]).logabsdet
        total += np.log(self.scales[count:]).sum()
        return pt.full_like(value, total / self.mode.size)


def _add_predictors(
    name: str,
    part: Predictors,
    likelihood: RowLikelihood,
    x: Array,
    covariates: Covariates,
) -> TensorVariable:
    """Add one part's coefficients and design, and return its (predictors, rows)."""
    design, block = part.design, part._build_block(x)
    variances = np.maximum(part.prior_variances, _MIN_PRIOR_VARIANCE)
    information = likelihood.inform(part.compute(x))
    dense, cross, *blocks = design.sum_information(
        block, information, likelihood.weights
    )
    factorization = ArrowMatrix(dense, cross, tuple(blocks)).factorize(1 / variances)
    assert factorization is not None

    labels, dense_count = _label_coefficients(name, part, covariates), len(block.dense)
    pm.modelcontext(None).add_coords(
        {f"{name}_coefficient": labels, f"{name}_column": labels[:dense_count]}
    )
    coefficients = pm.CustomDist(
        f"{name}_coefficients",
        part.prior_means,
        np.sqrt(variances),
        dist=lambda mean, sd, size: pm.Normal.dist(mean, sd, size=size),
        # An `initval` would prevent pm.do, pm.observe and pm.compute_log_likelihood.
        support_point=lambda *_: pt.as_tensor(part.coefficients),
        default_transform=_create_whitening(part.coefficients, factorization),
        dims=f"{name}_coefficient",
    )
    matrix = pm.Data(f"{name}_design", block.dense, dims=(f"{name}_column", "row"))
    indicators = np.eye(design.predictor_count)
    result = (coefficients[:dense_count] * indicators[:, design.columns[0]]) @ matrix
    indices = design.split(np.arange(len(labels), dtype=float))[1]
    for factor, index, values, codes in zip(
        design.factors, indices, block.factors, block.codes, strict=True
    ):
        effects = coefficients[index[:, codes].astype(int)] * values
        result += pt.dot(indicators[:, factor.columns[0]], effects)
    return result


def _create_whitening(mode: Array, factorization: ArrowFactorization) -> Whitening:
    dense_root = factorization.dense.inverse_root
    count = len(dense_root)
    root = np.zeros((count, mode.size))
    root[:, :count] = dense_root
    if factorization.inverses:
        levels = -np.einsum("dp,lzp->dzl", dense_root, factorization.coupling)
        levels = levels.reshape(count, factorization.inverses[0][:, 0].size)
        root[:, count : count + levels.shape[1]] = levels
    variances = [
        np.einsum("lzz->zl", block).ravel() for block in factorization.inverses
    ]
    return Whitening(mode, root, np.sqrt(np.concatenate([np.zeros(count), *variances])))


def _label_coefficients(
    name: str, part: Predictors, covariates: Covariates
) -> list[str]:
    """Return labels such as "location: age.2 × sex.1", for products of features."""
    design, items = part.design, covariates.items
    predictors = [f"{name}.{k + 1}" for k in range(design.predictor_count)]
    if name == "base":
        predictors = ["location", "log_scale"] + [
            f"component{k + 1}_{suffix}"
            for k in range(design.predictor_count // COMPONENT_SIZE)
            for suffix in _COMPONENT_NAMES
        ]
    features, counts = [""], [0] * len(items)
    for table in part.features.tables:
        for _ in table.values:
            counts[table.covariate] += 1
            features.append(f"{items[table.covariate].name}.{counts[table.covariate]}")

    def create_label(column: Array, level: str = "") -> str:
        names = filter(None, [level, features[column[1]], features[column[2]]])
        return f"{predictors[column[0]]}: {' × '.join(names) or 'intercept'}"

    return [create_label(column) for column in design.columns.T] + [
        create_label(column, f"{items[factor.covariate].name}={level}")
        for factor in design.factors
        for column in factor.columns.T
        for level in items[factor.covariate].levels
    ]


def _compute_log_likelihoods(
    heaviest: HeaviestModel,
    observed: Observed,
    x: Array,
    blur: Array | float,
    predictors: TensorVariable,
) -> TensorVariable:
    """Return each row's log likelihood, times its count and its weight."""
    columns = heaviest.split(predictors)
    likelihoods = windows = pt.zeros(())
    if model := heaviest.smooth:
        estimate = model.base.compute(x)
        base = [predictors[k] for k in range(len(estimate))]
        if observed.blur.any():
            base[1] = pt.log(pt.exp(2 * base[1]) + blur**2) / 2
        edges, weights = observed.cells
        cells = Cells(edges, weights * observed.is_smooth[:, None])
        quadratures = [
            build_quadrature(model, c, estimate) for c in (cells, observed.window)
        ]
        likelihoods, windows = integrate_laws(
            model, base, columns.get("field"), quadratures
        )
    if atoms := heaviest.point_masses:
        log_odds = pt.dot(atoms.basis, columns["atoms"])
        # Against the last category, which is the smooth part if there is one.
        odds = pt.exp(log_odds[: atoms.values.size] - log_odds[-1])
        likelihoods += (odds * observed.atom_likelihoods.T).sum(axis=0)
        windows += (odds * observed.atom_windows.T).sum(axis=0)
    return observed.weights * pt.log(pt.maximum(likelihoods / windows, 1e-300))


def _draw_responses(
    heaviest: HeaviestModel,
    predictors: Array,
    rng: np.random.Generator,
    size: Any = None,
) -> Array:
    """Draw from each row's law, before rounding, noise, censoring and truncation."""
    rows = predictors.reshape(-1, predictors.shape[-1])
    masses = heaviest.compute_masses(rows)
    levels, choices = rng.random((2, len(rows), 1))
    values = np.empty(len(rows))
    if heaviest.smooth:
        values = heaviest.create_laws(rows).compute_quantiles(levels)[:, 0]
    if heaviest.point_masses:
        index = (masses.cumsum(axis=1) < choices).sum(axis=1)
        is_atom = index < masses.shape[1]
        values[is_atom] = heaviest.point_masses.values[index[is_atom]]
    return values.reshape(predictors.shape[:-1])
