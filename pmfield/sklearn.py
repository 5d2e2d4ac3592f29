"""The entry points as scikit-learn estimators. They need the `sklearn` extra."""

from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, DensityMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

import pmfield as pmf
from pmfield.data.containers import as_native_column, get_table_columns
from pmfield.data.time_encoding import detect_time_encoding
from pmfield.kernels.compile import Array
from pmfield.validation import (
    RandomState,
    as_vector,
    raise_if_count,
    require_non_negative,
)

_TARGET_NAME = "__target__"


class FieldDensityEstimator(DensityMixin, BaseEstimator):
    """The density of one or two columns, with the methods of `KernelDensity`.

    Parameters
    ----------
    bounds : tuple, optional
        As in `pmfield.fit` or, for two columns, `pmfield.fit_joint`.
    periodic : bool or pair of bool, default False
        Whether the bounds are joined into a circle.
    missing : {"raise", "omit"}, default "raise"
        Whether a row with a missing entry is an error, or is left out.

    Attributes
    ----------
    density_ : Fit, DatedFit or JointFit
        The fitted density.

    Examples
    --------
    >>> from pmfield.sklearn import FieldDensityEstimator
    >>> X = np.random.default_rng(0).normal(size=(500, 1))
    >>> estimator = FieldDensityEstimator().fit(X)
    >>> np.exp(estimator.score_samples([[0.0]])).round(1)
    array([0.4])
    """

    def __init__(
        self,
        bounds: Any = None,
        periodic: bool | tuple[bool, bool] = False,
        missing: str = "raise",
    ) -> None:
        self.bounds = bounds
        self.periodic = periodic
        self.missing = missing

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing == "omit"
        return tags

    def fit(
        self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Estimate the density of the rows of `X`.

        Parameters
        ----------
        X : array_like or DataFrame of shape (n_samples, 1) or (n_samples, 2)
            Numbers, dates or durations.
        y : None
            Ignored.
        sample_weight : array_like of shape (n_samples,), optional
            Relative weights, on any scale.

        Returns
        -------
        FieldDensityEstimator
            The estimator itself.
        """
        points = self._validate_points(X, reset=True)
        if self.n_features_in_ > 2:
            raise ValueError(
                f"X must have one or two columns, not {self.n_features_in_}."
            )
        fit: Any = pmf.fit if self.n_features_in_ == 1 else pmf.fit_joint
        self.density_ = fit(
            points,
            self.bounds,
            periodic=self.periodic,
            weights=sample_weight,
            missing=self.missing,
        )
        return self

    def score_samples(self, X: ArrayLike) -> Array:
        """Compute the log density at each row.

        For one column this is `Fit.log_score`, which allows for point masses and
        rounding. A count scores the log of its probability.

        Parameters
        ----------
        X : array_like or DataFrame of shape (n_samples, n_features)
            Columns in the order in which they were fitted.

        Returns
        -------
        ndarray of shape (n_samples,)
            The log densities, with NaN for a row that has a missing entry.
        """
        check_is_fitted(self)
        points = self._validate_points(X, reset=False)
        if self.n_features_in_ == 1:
            return self.density_.log_score(as_native_column(points))
        if (table := get_table_columns(points)) is not None:
            # scikit-learn reads columns by position, whatever their names.
            points = dict(zip(self.density_.names, table.values(), strict=True))
        return self.density_.logpdf(points)

    def score(self, X: ArrayLike, y: None = None) -> float:
        """Compute the total log likelihood of the complete rows.

        Parameters
        ----------
        X : array_like or DataFrame of shape (n_samples, n_features)
            Columns in the order in which they were fitted.
        y : None
            Ignored.

        Returns
        -------
        float
            The sum of `score_samples`.
        """
        return float(np.nansum(self.score_samples(X)))

    def sample(
        self, n_samples: int = 1, random_state: RandomState = None
    ) -> NDArray[Any]:
        """Draw rows from the fitted density.

        Parameters
        ----------
        n_samples : int, default 1
            The number of rows.
        random_state : int, Generator or RandomState, optional
            The source of randomness.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            The draws.
        """
        check_is_fitted(self)
        points = np.asarray(self.density_.rvs(n_samples, random_state))
        return points.reshape(n_samples, self.n_features_in_)

    def _validate_points(self, X: Any, reset: bool) -> Any:
        """Check X as scikit-learn does, but keep its index, mask and dates."""
        table = get_table_columns(X)
        ensure_finite = "allow-nan" if self.missing == "omit" else True
        if table is None and not (np.ma.isMaskedArray(X) or _is_temporal(X)):
            return validate_data(
                self,
                X,
                reset=reset,
                dtype=np.float64,
                ensure_all_finite=ensure_finite,
                ensure_min_samples=2 if reset else 1,
            )
        if not hasattr(X, "shape") or len(X.shape) != 2:
            shape = getattr(X, "shape", None)
            raise ValueError(f"X must be two-dimensional, not of shape {shape}.")
        X = validate_data(self, X, reset=reset, skip_check_array=True)
        if table is not None and not any(map(_is_temporal, table.values())):
            check_array(X, ensure_all_finite=ensure_finite, estimator=self)
        return X


class FieldDensityRegressor(RegressorMixin, BaseEstimator):
    """The distribution of a target given its features, by `pmfield.fit_conditional`.

    A DataFrame keeps its dtypes, so text and categoricals need no encoder. Constant
    features are ignored.

    Parameters
    ----------
    bounds, period, ties, include, exclude, pooling
        As in `pmfield.fit_conditional`. The columns of an array are "x0", "x1", ...

    Attributes
    ----------
    model_ : ConditionalFit
        The fitted distribution, with its posterior. Its rows are sorted and merged.

    Examples
    --------
    >>> from pmfield.sklearn import FieldDensityRegressor
    >>> X = np.random.default_rng(0).uniform(0, 10, (300, 2))
    >>> y = np.random.default_rng(1).normal(2 * X[:, 0])
    >>> FieldDensityRegressor().fit(X, y).predict([[2, 5], [8, 5]]).round()
    array([ 4., 16.])
    """

    def __init__(
        self,
        bounds: Any = None,
        *,
        period: Any = None,
        ties: str = "auto",
        include: Any = None,
        exclude: Any = None,
        pooling: bool = True,
    ) -> None:
        self.bounds = bounds
        self.period = period
        self.ties = ties
        self.include = include
        self.exclude = exclude
        self.pooling = pooling

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Estimate the distribution of `y` given the rows of `X`.

        Parameters
        ----------
        X : array_like or DataFrame of shape (n_samples, n_features)
            The features.
        y : array_like of shape (n_samples,)
            The target.
        sample_weight : array_like of shape (n_samples,), optional
            Whole numbers repeat each row, as elsewhere in scikit-learn. Any other
            weights are relative.

        Returns
        -------
        FieldDensityRegressor
            The estimator itself.
        """
        target = validate_data(self, y=y, y_numeric=True)
        features = self._validate_features(X, reset=True)
        weights = np.ones(len(features))
        if sample_weight is not None:
            weights = as_vector(sample_weight, "sample_weight")
        require_non_negative(weights, "weights")
        if not len(features) == target.size == weights.size or not weights.any():
            raise ValueError(
                f"X, y and sample_weight must have one length, and not every weight "
                f"may be zero. The lengths are {len(features)}, {target.size} and "
                f"{weights.size}, and the weights sum to {weights.sum():g}."
            )
        table = features[weights > 0].assign(**{_TARGET_NAME: target[weights > 0]})
        amounts: dict[str, Any] = {"weights": weights[weights > 0]}
        if not (weights % 1).any():  # Merging makes repeated and weighted rows equal.
            counts = pd.Series(amounts["weights"], table.index)
            counts = counts.groupby([table[name] for name in table]).sum()
            table, amounts = (
                counts.index.to_frame(index=False),
                {"counts": counts.array},
            )
        names = [name for name in features if table[name].nunique() > 1]
        self.model_ = pmf.fit_conditional(
            table[_TARGET_NAME].rename("y"),
            table[names or list(features)],
            **self.get_params(),
            **amounts,
        )
        return self

    def predict(self, X: ArrayLike) -> Array:
        """Predict the mean of each row's distribution.

        Parameters
        ----------
        X : array_like or DataFrame of shape (n_samples, n_features)
            Columns in the order in which they were fitted.

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        features = self._validate_features(X, reset=False)
        return self.model_.mean(features)

    def predict_quantiles(self, X: ArrayLike, quantiles: ArrayLike) -> Array:
        """Predict quantiles, which never cross.

        Parameters
        ----------
        X : array_like or DataFrame of shape (n_samples, n_features)
            Columns in the order in which they were fitted.
        quantiles : array_like of shape (n_quantiles,)
            Probabilities from 0 to 1.

        Returns
        -------
        ndarray of shape (n_samples, n_quantiles)
        """
        features = self._validate_features(X, reset=False)
        return self.model_.ppf(np.reshape(quantiles, (-1, 1)), features).T

    def predict_log_density(self, X: ArrayLike, y: ArrayLike) -> Array:
        """Compute log p(y | x) for each row, before any rounding.

        Parameters
        ----------
        X : array_like or DataFrame of shape (n_samples, n_features)
            Columns in the order in which they were fitted.
        y : array_like of shape (n_samples,)
            The target.

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        features = self._validate_features(X, reset=False)
        return self.model_.logpdf(as_vector(y, "y"), features)

    def _validate_features(self, X: Any, reset: bool) -> pd.DataFrame:
        """Check X as scikit-learn does, but keep the dtypes of a table's columns."""
        if not reset:
            check_is_fitted(self)
        if issparse(X) or (table := get_table_columns(X)) is None:
            options = {"dtype": np.float64, "ensure_min_samples": 4 if reset else 1}
            columns = list(validate_data(self, X, reset=reset, **options).T)
        else:
            validate_data(self, X, reset=reset, skip_check_array=True)
            columns = [pd.Series(as_native_column(c)).array for c in table.values()]
        default_names = [f"x{k}" for k in range(len(columns))]
        names = getattr(self, "feature_names_in_", default_names)
        features = pd.DataFrame(dict(zip(names, columns, strict=True)))
        for name, count in features.isna().sum().items():
            raise_if_count(count, len(features), f"values of {name!r}", "are NaN")
        return features


def _is_temporal(values: Any) -> bool:
    if not (hasattr(values, "dtype") or hasattr(values, "type")):
        return False
    return detect_time_encoding(as_native_column(values)).is_temporal
