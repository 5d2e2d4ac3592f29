"""The base class of every fitted result."""

import html
from abc import ABC, abstractmethod
from os import PathLike
from typing import Any, ClassVar

from pmfield.io import storage
from pmfield.io.loading import restore


class Result(ABC):
    """A fitted distribution with its posterior.

    A subclass supplies the summary properties and `_to_record`, and is registered in
    `io/loading.py` under its `_record_kind`. Its `repr` is a title, and then one
    statement on each line.
    """

    _record_kind: ClassVar[str]

    @property
    @abstractmethod
    def size(self) -> float:
        """The effective sample size, allowing for weights, copies and dependence."""

    @property
    @abstractmethod
    def notes(self) -> list[str]:
        """What was found out about the data, and what they cannot show."""

    @property
    @abstractmethod
    def log_evidence(self) -> float:
        """The log probability of the data, averaged over the models."""

    @property
    @abstractmethod
    def weights(self) -> dict[str, float]:
        """The posterior weight of each model that has any, heaviest first."""

    @abstractmethod
    def _to_record(self, include_rows: bool = True) -> storage.Record:
        """Return the saved form, which files and pickles share.

        Unless `include_rows`, it holds nothing from which a row can be recovered.
        """

    def save(self, path: str | PathLike[str], include_rows: bool = True) -> None:
        """Write a netCDF file that `load` reads.

        By default the file holds every row of the data, as a pickle does.

        Parameters
        ----------
        path
            The file to write. If writing fails, an existing file is left whole.
        include_rows
            If False, the file holds the estimate and its draws, and no value that fewer
            than five rows share. It still gives densities, bands and predictions, but
            not `evidence`, `check` or `log_bayes_factor`. This is not differential
            privacy: the estimate itself shows roughly where an outlier lies.

        Examples
        --------
        >>> fit = pmf.fit(np.random.default_rng(0).normal(size=200))
        >>> fit.save("fit.nc")
        >>> pmf.load("fit.nc").size
        200.0
        """
        storage.write_record(self._record_kind, self._to_record(include_rows), path)

    def __reduce__(self) -> tuple[Any, ...]:
        record = storage.normalize_record(self._to_record())
        return restore, (self._record_kind, record, storage.FORMAT_VERSION)

    def _repr_html_(self) -> str:
        title, *lines = (html.escape(line.strip()) for line in repr(self).splitlines())
        items = "".join(f"<li>{line}</li>" for line in lines)
        return f"<b>{title}</b>" + (f"<ul>{items}</ul>" if lines else "")
