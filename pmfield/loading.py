"""Open a saved result."""

from os import PathLike
from typing import TYPE_CHECKING

from pmfield.io.loading import restore
from pmfield.io.storage import read_record

if TYPE_CHECKING:
    from pmfield.bivariate.result import JointFit
    from pmfield.regression.conditional_fit import ConditionalFit
    from pmfield.regression.group_fits import GroupFits
    from pmfield.results.dated import DatedFit
    from pmfield.results.fit import Fit


def load(
    path: str | PathLike[str],
) -> Fit | DatedFit | GroupFits | ConditionalFit | JointFit:
    """Read a result that its `save` method wrote, in any released format.

    Parameters
    ----------
    path
        The netCDF file.

    Returns
    -------
    Fit, DatedFit, GroupFits, ConditionalFit or JointFit
        The saved result, with the answers that it gave when it was saved.

    Raises
    ------
    ValueError
        If the file is damaged, is not a saved result, or has a newer format.

    Examples
    --------
    >>> pmf.fit(np.random.default_rng(0).normal(size=200)).save("fit.nc")
    >>> pmf.load("fit.nc").size
    200.0
    """
    return restore(*read_record(path))
