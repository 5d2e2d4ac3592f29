"""The density that a field defines."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import Continuous, _support_point
from pymc.distributions.shape_utils import maybe_resize
from pymc.distributions.transforms import _default_transform
from pymc.pytensorf import resolve_shapes
from pymc.util import check_dist_not_registered
from pytensor.graph import Constant, Variable
from pytensor.tensor import TensorLike, TensorVariable
from pytensor.tensor.random.op import RandomVariable

from pmfield.core.grid import Grid
from pmfield.data.likelihoods import Likelihoods
from pmfield.data.reading import NOISE_RADIUS, Intervals, check_intervals
from pmfield.data.support import as_pair
from pmfield.kernels.compile import Array
from pmfield.lattice.plane import is_grid_pair
from pmfield.pymc.arguments import (
    align_columns,
    as_field,
    as_observed,
    as_tensor,
    can_broadcast,
    encode_times,
    evaluate,
    evaluate_if_known,
    is_known,
    require_grid,
    require_non_negative,
    require_on_grid,
)
from pmfield.pymc.batches import freeze_dims, split_rows
from pmfield.pymc.coordinates import build_default_start
from pmfield.pymc.field_distribution import FieldDistribution
from pmfield.pymc.latent import LatentTransform
from pmfield.pymc.observed_likelihoods import TRIANGLE_KEYS, read_likelihoods
from pmfield.pymc.plane.observations import PlaneDensity
from pmfield.pymc.row_data import attach_row_data
from pmfield.pymc.standardization import standardize_errors, standardize_tilt
from pmfield.pymc.variables import FieldDensityRV, find_fields, get_lattice
from pmfield.validation import raise_if_any, require_finite

# The options that may have one value for each observation, and their names in messages.
_COLUMN_NAMES = {
    "loc": "values of loc",
    "scale": "values of scale",
    "noise": "noise values",
    "weights": "weights",
}


class FieldDensity(Continuous):
    r"""The density :math:`Q = e^{-\phi} / L` of a field, with area exactly 1.

    Q takes that value at each cell's centre and is continuous between centres.

    Parameters
    ----------
    name : str
        The variable's name in the model.
    phi : tensor_like of float
        A field, with one value per cell on its last axis. It need not be normalised, so
        fields may be added. Other axes are a batch, and ``phi[group]`` is cheap.
    grid : Grid or pair of Grid
        On a pair each value is a point (x, y), and only `interpolate` applies.
    base : unnamed distribution, optional
        A ``.dist()`` with density f and distribution function F, which the field tilts.
        The density becomes :math:`f(x) e^{-\phi(F(x))}`, with the support and the tails
        of f. The grid's range then represents the probabilities from 0 to 1.
    loc, scale : tensor_like of float, optional
        The mean and the standard deviation, by default 0 and 1 if only one is given.
        The field is then the shape of a standardised error, which is normal if the
        field is flat. The grid gives only the cells, which are spread over the whole
        line, so ``Grid(0, 1, 32)`` serves for any data.
    noise : tensor_like of float, optional
        The standard deviation of a Gaussian error in each value. The true values are
        integrated out, and draws include the error.
    truncation : pair of tensor_like or None, optional
        The limits within which a recorded value had to lie in order to be observed.
    weights : tensor_like of float, optional
        Each multiplies the log-likelihood of its observation, so 2 counts it twice.
    interpolate : bool, default True
        If False, Q is constant in each cell. That is exactly the model of `saddle` and
        `scan`, but has no gradient in x.
    standardize : bool, default True
        If free variables can change the base of every row alike, as an intercept or a
        common scale can, the field is kept from making the same change. They then give
        the base that is closest to the density. If False, the two are confounded.
    selection : callable or Selection, optional
        With `Likelihoods`, the probability of detection, as in `fit`.
    observed : array_like, pm.Data, Intervals or Likelihoods, optional
        On a periodic grid the values are wrapped, as in `Grid.counts`. `Intervals` are
        for binned or censored values, and the latent values of `Likelihoods` are
        integrated out. Draws are then of the values themselves.
    **kwargs
        As for any PyMC distribution, such as `dims` or `shape`.

    Returns
    -------
    TensorVariable
        A scalar random variable, or a batch of independent ones.

    Examples
    --------
    >>> import pymc as pm
    >>> grid = pmf.Grid(0, 1, 16)
    >>> with pm.Model() as model:
    ...     ell = pmf.SmoothnessScale("ell", grid=grid)
    ...     phi = pmf.FieldPrior("phi", ell, order=2, grid=grid)
    ...     x = pmf.FieldDensity("x", phi, grid, observed=[0.2, 0.3, 0.7])
    >>> model.free_RVs, model.observed_RVs
    ([ell, phi], [x])
    """

    rv_type = FieldDensityRV
    rv_op = FieldDensityRV.rv_op

    def __new__(  # type: ignore[misc]
        cls, name: str, phi: TensorLike, grid: Grid | tuple[Grid, Grid], **kwargs: Any
    ) -> TensorVariable:
        if is_grid_pair(grid):
            return PlaneDensity(name, phi, grid, **kwargs)
        grid = require_grid(grid)
        phi = as_field(phi, grid)
        _require_periodic_prior(phi, grid)
        row_data: dict[str, TensorVariable] = {}
        selection = kwargs.pop("selection", None)
        if isinstance(rows := kwargs.get("observed"), Likelihoods):
            row_data, kwargs["observed"] = read_likelihoods(
                rows, selection, grid, kwargs
            )
        elif selection is not None:
            raise ValueError("selection needs Likelihoods as the observed values.")
        kwargs |= _read_columns(kwargs, grid)
        observed = kwargs.get("observed")
        row = split_rows(phi)[1]
        if observed is not None:
            options = _build_options(kwargs, grid)
            is_bounded = kwargs.get("base") is None and "scale" not in options
            if isinstance(observed, Intervals):
                row_data, observed = _read_intervals(observed, grid)
            has_shape = any(
                kwargs.get(key) is not None for key in ("dims", "shape", "size")
            )
            per_point = phi[..., 0], kwargs.get("base"), *options.values()
            may_drop_masked = not has_shape and not any(
                getattr(x, "ndim", 0) for x in per_point
            )
            observed = as_observed(observed, grid, may_drop_masked)
            kwargs["observed"] = attach_row_data(observed, row_data)
            observed = as_tensor(observed, "observed values")
            _check_observed(observed, options | row_data, grid, is_bounded)
            _check_batch_shapes(observed, row, kwargs)
            row = freeze_dims(row) if isinstance(observed, Constant) else row
        return super().__new__(cls, name, phi, grid, _model_row=row, **kwargs)

    @classmethod
    def dist(  # type: ignore[override]
        cls,
        phi: TensorLike,
        grid: Grid | tuple[Grid, Grid],
        *,
        base: TensorVariable | None = None,
        loc: TensorLike | None = None,
        scale: TensorLike | None = None,
        noise: TensorLike | None = None,
        truncation: tuple[TensorLike | None, TensorLike | None] | None = None,
        weights: TensorLike | None = None,
        interpolate: bool = True,
        standardize: bool = True,
        _model_row: TensorVariable | None = None,
        **kwargs: Any,
    ) -> TensorVariable:
        """Create a variable that belongs to no model.

        Parameters
        ----------
        phi, grid, base, loc, scale, noise, truncation, weights
            As in the class.
        interpolate, standardize
            As in the class.

        Returns
        -------
        TensorVariable
            An unnamed random variable.
        """
        arguments: dict[str, Any] = {"loc": loc, "scale": scale, "noise": noise}
        arguments |= {"truncation": truncation, "weights": weights}
        if is_grid_pair(grid):
            kwargs |= arguments | {"base": base}
            return PlaneDensity.dist(phi, grid, interpolate=interpolate, **kwargs)
        grid = require_grid(grid)
        fields, row = split_rows(as_field(phi, grid))
        if _model_row is not None:
            row = _model_row
        elif weights is not None:
            raise ValueError("weights need a named FieldDensity, not a .dist().")
        options = _build_options(arguments, grid)
        base_op, base_params = None, ()
        if base is not None:
            base_op, base_params = _read_base(base, options, grid)
            shape = resolve_shapes(tuple(pt.broadcast_shape(row, base)))
            row = pt.broadcast_to(row, shape)
            if standardize:
                fields = standardize_tilt(fields, grid, base_op, base_params)
        elif "scale" in options:
            fields, grid = standardize_errors(fields, grid)
        wraps = _model_row is not None and grid.periodic and base is None
        distribution = FieldDistribution(
            grid, bool(interpolate), wraps, tuple(options), base_op
        )
        return super().dist(
            [fields, row, *options.values(), *base_params],
            distribution=distribution,
            **kwargs,
        )


@_default_transform.register(FieldDensityRV)
def _get_default_transform(op: FieldDensityRV, rv: TensorVariable) -> Any:
    if op.distribution.has_latent_coordinates:
        return LatentTransform(op.distribution)
    return op.distribution.build_transform(*rv.owner.inputs[2:])


@_support_point.register(FieldDensityRV)
def _get_support_point(op: Any, rv: Any, rng: Any, size: Any, *params: Any) -> Any:
    median = maybe_resize(op.distribution.median(*params), size).astype(rv.dtype)
    return build_default_start(median, tuple(median.shape))


def _require_periodic_prior(phi: TensorVariable, grid: Grid) -> None:
    """Raise if `grid` is periodic, but none of the fields with its cells is."""
    grids = [get_lattice(x).grid for x in find_fields(phi)]
    is_periodic = [other.periodic for other in grids if other.cells == grid.cells]
    if grid.periodic and is_periodic and not any(is_periodic):
        raise ValueError(
            "grid is periodic, but the grid of the FieldPrior in phi is not. "
            "Pass the same grid to both."
        )


def _read_columns(kwargs: dict[str, Any], grid: Grid) -> dict[str, Any]:
    """Return the observations and the options, aligned and in grid units."""
    observed, limits = kwargs.get("observed"), kwargs.get("truncation")
    is_intervals = isinstance(observed, Intervals)
    lower, upper = observed, None
    if isinstance(observed, Intervals):
        lower, upper = observed.lower, observed.upper
    lower_limit, upper_limit = (
        (None, None) if limits is None else as_pair(limits, "truncation")
    )
    columns = {
        "observed values": lower,
        "upper ends": upper,
        "lower truncation limits": lower_limit,
        "upper truncation limits": upper_limit,
    } | {name: kwargs.get(key) for key, name in _COLUMN_NAMES.items()}
    time_encodings = [grid.calendar] * 5 + [grid.calendar.difference_encoding] * 3
    lower, upper, lower_limit, upper_limit, *options = map(
        encode_times, align_columns(columns), time_encodings, columns, strict=False
    )
    return {
        "observed": Intervals(lower, upper) if is_intervals else lower,
        "truncation": None if limits is None else (lower_limit, upper_limit),
    } | dict(zip(_COLUMN_NAMES, options, strict=True))


def _build_options(arguments: dict[str, Any], grid: Grid) -> dict[str, TensorVariable]:
    """Return the options of `FieldDistribution` that `arguments` give."""
    options = {
        key: as_tensor(arguments[key], name)
        for key, name in _COLUMN_NAMES.items()
        if arguments.get(key) is not None
    }
    if options.keys() & {"loc", "scale"}:
        for key, default in ("loc", 0.0), ("scale", 1.0):
            tensor = options.setdefault(key, as_tensor(default, key))
            if (values := evaluate_if_known(tensor, key)) is not None:
                require_finite(values, _COLUMN_NAMES[key])
        if (values := evaluate_if_known(options["scale"], "scale")) is not None:
            raise_if_any(values <= 0, "values of scale", "are not positive")
    if "weights" in options:
        require_non_negative(options["weights"], "weights")
    if (values := evaluate_if_known(options.get("noise", 0), "noise")) is not None:
        require_finite(values, "noise values")
        raise_if_any(values < 0, "noise values", "are negative")
        is_too_wide = grid.periodic & (values > grid.length / 3)
        raise_if_any(is_too_wide, "noise values", "exceed a third of the period")
    if (truncation := arguments.get("truncation")) is not None:
        if grid.periodic:
            raise ValueError(
                "A periodic density cannot be truncated. Use an open grid over the arc."
            )
        name = "truncation limits"
        options["lower_limit"], options["upper_limit"] = (
            as_tensor(end, name) for end in as_pair(truncation, "truncation")
        )
        widths = options["upper_limit"] - options["lower_limit"]
        if (gaps := evaluate_if_known(widths, name)) is not None:
            raise_if_any(~(gaps > 0), name, "are NaN or do not have lower < upper")
    return options


def _read_intervals(
    intervals: Intervals, grid: Grid
) -> tuple[dict[str, TensorVariable], TensorVariable | Array]:
    """Return the ends of the intervals, and a finite point of each as its value."""
    name = "interval ends"
    pair = as_pair((intervals.lower, intervals.upper), "Intervals")
    low, high = (evaluate_if_known(end, name) for end in pair)
    if low is None or high is None:
        raise ValueError("The ends of Intervals must be data, not random variables.")
    if low.size > 1 and high.size > 1 and low.shape != high.shape:
        raise ValueError(f"There are {low.size} lower ends for {high.size} upper ends.")
    check_intervals(low, high, grid.support)
    lower, upper = (as_tensor(end, name) for end in pair)
    finite_upper = pt.switch(pt.isinf(upper), grid.centers[0], upper)
    value = pt.switch(pt.isinf(lower), finite_upper, lower)
    is_mutable = any(isinstance(end, Variable) for end in pair)
    return {"lower": lower, "upper": upper}, value if is_mutable else evaluate(value)


def _check_observed(
    observed: TensorVariable,
    options: dict[str, TensorVariable],
    grid: Grid,
    is_bounded_by_grid: bool,
) -> None:
    """Raise if a known observation has zero density under every field."""
    if (x := evaluate_if_known(observed, "observed values")) is None:
        return
    options = {k: v for k, v in options.items() if k not in TRIANGLE_KEYS}
    known = {
        k: v for k in options if (v := evaluate_if_known(options[k], k)) is not None
    }
    for key, values in known.items():
        if values.ndim > x.ndim or not can_broadcast(values.shape, x.shape):
            name = _COLUMN_NAMES.get(key, "truncation limits")
            raise ValueError(
                f"There are {values.size} {name} for {x.size} observed values."
            )
    lower, upper = np.broadcast_arrays(known.get("lower", x), known.get("upper", x))
    start = np.maximum(lower, known.get("lower_limit", -np.inf))
    end = np.minimum(upper, known.get("upper_limit", np.inf))
    is_truncated = (start > end) | ((start == end) & (lower < upper))
    raise_if_any(is_truncated, "observed values", "lie outside their truncation limits")
    if is_bounded_by_grid and ("noise" in known or "noise" not in options):
        radius = NOISE_RADIUS * known.get("noise", 0.0)
        require_on_grid(start - radius, end + radius, grid)


def _check_batch_shapes(
    observed: TensorVariable, row: TensorVariable, arguments: dict[str, Any]
) -> None:
    """Raise if an argument has one entry for each of some other observations."""
    tensors = {"phi": row} | {
        key: arguments.get(key) for key in ("base", "loc", "scale")
    }
    for name, tensor in tensors.items():
        if not (isinstance(tensor, TensorVariable) and tensor.ndim):
            continue
        lengths = resolve_shapes((*tensor.shape, *observed.shape))
        if all(map(is_known, lengths)):
            values = tuple(int(evaluate(length)) for length in lengths)
            shape, expected = values[: tensor.ndim], values[tensor.ndim :]
            if len(shape) > len(expected) or not can_broadcast(shape, expected):
                raise ValueError(
                    f"{name} has a batch of the shape {shape}, which does not fit "
                    f"observed values of the shape {expected}."
                )


def _read_base(
    base: Any, options: dict[str, Any], grid: Grid
) -> tuple[Any, tuple[Any, ...]]:
    """The Op and the parameters of a base."""
    op: Any = getattr(getattr(base, "owner", None), "op", None)
    has_size = "[size]" in (getattr(op, "extended_signature", None) or "")
    if not (isinstance(op, RandomVariable) or has_size):
        raise ValueError(
            f"base must be a plain PyMC distribution from `.dist()`, not {base!r}. "
            "Truncate, censor or mix the FieldDensity instead of its base."
        )
    if op.ndim_supp or not base.dtype.startswith("float"):
        raise ValueError(
            f"base must be a continuous scalar distribution, not {op.name}."
        )
    if grid.tails.any():
        raise ValueError(
            "With a base the grid stands for probabilities, so it needs two bounds."
        )
    if "scale" in options:
        raise ValueError("Pass either a base, or loc and scale, but not both.")
    if "noise" in options:
        raise ValueError("noise cannot be combined with a base. Use loc and scale.")
    check_dist_not_registered(base)
    try:
        pm.logcdf(base, pt.scalar(), warn_rvs=False)
        pm.icdf(base, pt.scalar(), warn_rvs=False)
    except NotImplementedError:
        raise ValueError(
            f"base needs logcdf and icdf, which {op.name} lacks."
        ) from None
    return op, tuple(op.dist_params(base.owner))
