"""Rebuild a result of any kind from a record of any released format."""

from pkgutil import resolve_name
from typing import Any

from pmfield.io import storage

# The function that restores each kind from a record and its format version. They are
# named, not imported, because they import this module and some are slow to load.
_RESTORERS = {
    "fit": "pmfield.results.fit:restore_fit",
    "dated fit": "pmfield.results.dated:restore_dated",
    "groups": "pmfield.regression.group_fits:restore_groups",
    "conditional": "pmfield.regression.conditional_fit:restore_conditional",
    "joint": "pmfield.bivariate.result:restore_joint",
}


def restore(kind: str, record: storage.Record, version: int) -> Any:
    """Rebuild a result from its record. Pickles name this function by its path."""
    storage.check_version(version)
    if kind not in _RESTORERS:
        raise ValueError(
            f"The saved result has the new kind {kind!r}. Upgrade pmfield."
        )
    return resolve_name(_RESTORERS[kind])(record, version)
