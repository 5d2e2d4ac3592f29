"""A result of `pmf.fit` as a distribution."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import Continuous
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from pmfield.core.density import Density
from pmfield.pymc.fitted_joint import FittedJoint
from pmfield.pymc.piecewise import PiecewiseDensity, count_edges_below
from pmfield.pymc.scalar_distribution import (
    ScalarDistribution,
    ScalarRV,
    build_interval_transform,
)


@dataclass(frozen=True)
class FittedDistribution(ScalarDistribution):
    curve: Density

    def build_transform(self, *params: Any) -> Any:
        if count := self.curve.atoms.values.size:
            raise ValueError(
                f"The fit has {count} point masses, which a sampler cannot draw. "
                "For a latent variable, pass fit.smooth."
            )
        return build_interval_transform(*self.curve.support())

    def logp(self, x: Any, *params: Any) -> TensorVariable:
        smooth = self._build_pieces().log_density(0, x)
        values, masses = self.curve.atoms
        if not values.size:
            return smooth
        nearest = count_edges_below(values[:-1] + np.diff(values) / 2, x)
        is_atom = pt.isclose(x, pt.constant(values)[nearest], rtol=1e-7, atol=0)
        return pt.switch(
            is_atom, pt.log(masses)[nearest], smooth + pt.log(self._smooth_mass)
        )

    def log_tail_mass(self, x: Any, upper: bool, *params: Any) -> TensorVariable:
        pieces = self._build_pieces()
        values, masses = self.curve.atoms
        smooth = (
            pieces.reflect().log_mass_below(0, -x)
            if upper
            else pieces.log_mass_below(0, x)
        )
        if not values.size:
            return smooth
        tail_masses = (
            np.r_[masses[::-1].cumsum()[::-1], 0]
            if upper
            else np.r_[0, masses.cumsum()]
        )
        return pt.logaddexp(
            smooth + pt.log(self._smooth_mass),
            pt.log(tail_masses)[count_edges_below(values, x)],
        )

    def icdf(self, probability: Any, *params: Any) -> TensorVariable:
        values, masses = self.curve.atoms
        if not values.size:
            return self._build_pieces().quantile(0, probability)
        # The cdf jumps at each atom, and `atom_count` counts the jumps that have begun.
        cdf_at_atoms = self.curve.cdf(values)
        atom_count = count_edges_below(cdf_at_atoms - masses, probability)
        atom_mass = pt.constant(np.r_[0, masses.cumsum()])[atom_count]
        smooth_probability = (probability - atom_mass) / (self._smooth_mass or 1)
        smooth = self._build_pieces().quantile(0, pt.clip(smooth_probability, 0, 1))
        is_atom = probability <= pt.constant(np.r_[-1, cdf_at_atoms])[atom_count]
        return pt.switch(is_atom, pt.constant(values)[atom_count - 1], smooth)

    @property
    def _smooth_mass(self) -> np.float64:
        return np.maximum(1 - self.curve.atoms.masses.sum(), 0.0)

    def _build_pieces(self) -> PiecewiseDensity:
        logs = self.curve.logs[None]
        left, right = pt.constant(logs[:, :-1]), pt.constant(logs[:, 1:])
        return PiecewiseDensity(self.curve.knots, left, right, self.curve.tails)


class FittedDensityRV(ScalarRV):
    name = "fitted_density"
    _print_name = ("FittedDensity", "\\operatorname{FittedDensity}")


class FittedDensity(Continuous):
    """The density that `pmf.fit` found, as a prior, a likelihood or a `base`.

    It is the fit's own curve, tails included, without the uncertainty of its band.
    At a point mass, `logp` is the log of that mass.

    Parameters
    ----------
    name : str
        The variable's name in the model.
    fit : Fit, DatedFit or JointFit
        If a `Fit` has point masses, a latent variable needs ``fit.smooth``. A joint
        fit gives its `pdf`, interpolated on a fine mesh. Dates and durations are
        numbers of days, as in ``fit.days``, and `observed` times are converted.
    **kwargs
        As for any PyMC distribution, such as `observed`, `dims` or `shape`.

    Returns
    -------
    TensorVariable
        A scalar random variable or, for a joint fit, a pair along the last axis. It
        may be a batch of independent ones.

    Examples
    --------
    >>> import pymc as pm
    >>> earlier = pmf.fit(np.random.default_rng(0).beta(2, 5, 100), bounds=(0, 1))
    >>> with pm.Model() as model:
    ...     rate = pmf.FittedDensity("rate", earlier)
    ...     successes = pm.Binomial("successes", 20, rate, observed=9)
    >>> model.free_RVs
    [rate]
    """

    rv_type = FittedDensityRV
    rv_op = FittedDensityRV.rv_op

    def __new__(cls, name: str, fit: Any, **kwargs: Any) -> TensorVariable:  # type: ignore[misc]
        observed = kwargs.get("observed")
        if observed is not None and not isinstance(observed, Variable):
            if hasattr(fit, "_encode_points"):
                kwargs["observed"] = fit._encode_points(observed)
            elif hasattr(fit, "time_encoding"):
                kwargs["observed"] = fit.time_encoding.encode(observed, "observed")
        return super().__new__(cls, name, fit, **kwargs)

    @classmethod
    def dist(cls, fit: Any, **kwargs: Any) -> TensorVariable:  # type: ignore[override]
        """Create a variable that belongs to no model.

        Parameters
        ----------
        fit
            As in the class.

        Returns
        -------
        TensorVariable
            An unnamed random variable.
        """
        # The classes of dated and joint fits belong to later layers.
        fit = getattr(fit, "days", fit)
        if hasattr(fit, "_table"):
            return FittedJoint.dist([], table=fit._table, **kwargs)
        if not isinstance(fit, Density):
            raise ValueError(
                f"fit must be a result of fit or fit_joint, not {type(fit).__name__}."
            )
        curve = Density(fit.knots, fit.logs, fit.tails, fit.periodic, fit.atoms)
        return super().dist([], distribution=FittedDistribution(curve), **kwargs)
