"""Density estimation with a field-theory prior."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pmfield.core.density import Density
from pmfield.core.draws import Draws
from pmfield.core.estimate import Estimate
from pmfield.core.grid import Grid
from pmfield.data.likelihoods import Likelihoods
from pmfield.data.reading import Intervals
from pmfield.data.selection import Selection
from pmfield.fitting import fit
from pmfield.inference.convergence import ConvergenceError, ConvergenceWarning
from pmfield.io.legacy_pickles import register_moved_modules
from pmfield.lattice.prior import fourier_draws, prior_draws
from pmfield.lattice.saddle import Saddle, saddle
from pmfield.lattice.scan import Scan, best_ell, scan
from pmfield.loading import load
from pmfield.results.compare import js_divergence, kl_divergence
from pmfield.results.dated import DatedFit
from pmfield.results.fit import Fit

if TYPE_CHECKING:
    from pmfield.bayes_factor import log_bayes_factor
    from pmfield.bivariate.corner import corner
    from pmfield.bivariate.fitting import fit_joint
    from pmfield.bivariate.result import JointFit

register_moved_modules()

# These load on first use, so that `fit` does not wait for them or their imports.
_LAZY_MODULES = {
    "pmfield.bayes_factor": ("log_bayes_factor",),
    "pmfield.bivariate.corner": ("corner",),
    "pmfield.bivariate.fitting": ("fit_joint",),
    "pmfield.bivariate.result": ("JointFit",),
    "pmfield.pymc": (
        "FieldCounts",
        "FieldDensity",
        "FieldPrior",
        "FittedDensity",
        "MarginalField",
        "SmoothnessScale",
    ),
    "pmfield.diagnostics.agreement": ("Difference", "NutsDraws", "NutsReference"),
    "pmfield.diagnostics.comparison": ("NutsComparison", "compare_with_nuts"),
    "pmfield.posterior": ("from_posterior",),
    "pmfield.regression.fitting": ("fit_conditional", "fit_groups"),
    "pmfield.regression.group_fits": ("GroupFits",),
    "pmfield.regression.conditional_fit": ("ConditionalFit",),
    "pmfield.transport.prior": ("create_prior",),
}
_MODULE_BY_NAME = {
    name: module for module, names in _LAZY_MODULES.items() for name in names
}

__all__ = [
    "ConvergenceError",
    "ConvergenceWarning",
    "DatedFit",
    "Density",
    "Draws",
    "Estimate",
    "Fit",
    "Grid",
    "Intervals",
    "JointFit",
    "Likelihoods",
    "Saddle",
    "Scan",
    "Selection",
    "best_ell",
    "corner",
    "fit",
    "fit_joint",
    "fourier_draws",
    "js_divergence",
    "kl_divergence",
    "load",
    "log_bayes_factor",
    "prior_draws",
    "saddle",
    "scan",
]


def __getattr__(name: str) -> Any:
    if name in _MODULE_BY_NAME:
        return getattr(import_module(_MODULE_BY_NAME[name]), name)
    raise AttributeError(f"module 'pmfield' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_MODULE_BY_NAME})
