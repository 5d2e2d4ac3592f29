"""The mapping between the keys of saved records and the attributes of classes.

Keys are fixed by the released formats. Attributes may be renamed at any time.
"""

from collections.abc import Callable
from typing import Any

from pmfield.io.storage import Record


class Schema[T]:
    """How one class is saved.

    Each of `keys` is saved from the attribute of the same name. `renamed` maps further
    keys to their attributes. When an attribute is renamed, its key moves there.
    """

    def __init__(self, create: Callable[..., T], *keys: str, **renamed: str) -> None:
        self._create = create
        self._attributes = {key: key for key in keys} | renamed

    def encode(self, instance: T) -> Record:
        """Return the record of an instance. Attributes that are None are left out."""
        values = {
            key: getattr(instance, name) for key, name in self._attributes.items()
        }
        return {key: value for key, value in values.items() if value is not None}

    def decode(self, record: Record, **arguments: Any) -> T:
        """Create an instance. `arguments` fill the attributes that `record` lacks."""
        saved = {n: record[key] for key, n in self._attributes.items() if key in record}
        return self._create(**arguments | saved)

    def encode_table(self, instances: list[T]) -> Record:
        """Return one record for many instances, with a row of each array for each."""
        return {
            key: [getattr(instance, name) for instance in instances]
            for key, name in self._attributes.items()
        }

    def decode_table(self, record: Record, **columns: Any) -> list[T]:
        """Invert `encode_table`. `columns` hold further attributes, row by row."""
        for key, name in self._attributes.items():
            columns[name] = (
                record[key].tolist() if record[key].ndim == 1 else record[key]
            )
        rows = zip(*columns.values(), strict=True)
        return [self._create(**dict(zip(columns, row, strict=True))) for row in rows]
