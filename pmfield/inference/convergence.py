"""How a solver's failure reaches the user."""

import warnings
from pathlib import Path

_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])


class ConvergenceError(RuntimeError):
    """No answer can be given, because a solver did not converge."""


class ConvergenceWarning(RuntimeWarning):
    """An answer may be inaccurate, because a solver or a sampler did not converge."""


def warn_not_converged(message: str) -> None:
    """Issue a ConvergenceWarning that points at the user's call."""
    warnings.warn(message, ConvergenceWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))
