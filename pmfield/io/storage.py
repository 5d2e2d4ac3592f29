"""Records, which are the saved form of every result, and their netCDF files.

A record is a dict of arrays, numbers, strings and further records. A file has the
attributes `pmfield_format`, `kind` and `checksum`. Each netCDF variable costs
milliseconds, so all arrays of one dtype share one, and a JSON index holds the rest.
Before format 5, each array was a variable and each record a group.
"""

import json
import math
import shutil
import uuid
import zlib
from collections import Counter, defaultdict
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

FORMAT_VERSION = 7
_INDEX_NAME = "record_index"

Record = dict[str, Any]


def normalize_record(record: Record) -> Record:
    """Return a copy that holds only records, arrays and scalars, as a file would."""
    normalized: Record = {}
    for key, value in record.items():
        if isinstance(value, dict):
            normalized[key] = normalize_record(value)
        else:
            array = np.array(value, order="C")
            normalized[key] = array if array.ndim else array.item()
    return normalized


def write_record(kind: str, record: Record, path: str | PathLike[str]) -> None:
    """Replace the file atomically, and keep its permissions."""
    content = _serialize_record(kind, normalize_record(record))
    target = Path(path).expanduser().resolve()
    temporary = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        temporary.touch()
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.write_bytes(content)
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)


def read_record(path: str | PathLike[str]) -> tuple[str, Record, int]:
    """Return the kind of result in a file, its record and its format version."""
    import h5netcdf

    content = Path(path).expanduser().read_bytes()
    try:
        with h5netcdf.File(BytesIO(content), "r", decode_vlen_strings=True) as file:
            attributes = dict(file.attrs)
            version = attributes.get("pmfield_format")
            record = _read_group(file) if version in range(FORMAT_VERSION + 1) else {}
        if _INDEX_NAME in record:
            record = _unpack_variables(record)
    except Exception as error:  # HDF5 reports damage as almost any type of error.
        raise ValueError(
            f"{path} is damaged, or is not a netCDF-4 file: {error}"
        ) from None
    if version is None:
        raise ValueError(f"{path} is not a saved pmfield fit.")
    check_version(version)
    record = normalize_record(record)
    if _compute_checksum(record) != attributes.get("checksum"):
        raise ValueError(
            f"{path} is damaged: its contents do not match their checksum."
        )
    return attributes.get("kind", "fit"), record, int(version)


def check_version(version: object) -> None:
    if not isinstance(version, int | np.integer) or version < 1:
        raise ValueError(f"This fit is damaged: its format version is {version!r}.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This fit has format version {version}, which is newer than this pmfield "
            f"reads ({FORMAT_VERSION}). Upgrade pmfield."
        )


def _serialize_record(kind: str, record: Record) -> bytes:
    import h5netcdf

    arrays_by_dtype: defaultdict[str, list[np.ndarray]] = defaultdict(list)
    sizes: Counter[str] = Counter()

    def store_array(array: np.ndarray) -> list[Any]:
        """Return its entry in the index: [dtype, shape, offset or strings]."""
        if array.dtype.kind in "OU":
            return ["str", array.shape, list(map(str, array.flat))]
        dtype = array.dtype.name
        arrays_by_dtype[dtype].append(array.ravel())
        sizes[dtype] += array.size
        return [dtype, array.shape, sizes[dtype] - array.size]

    index = json.dumps(record, default=store_array).encode()
    variables = {k: np.concatenate(v) for k, v in arrays_by_dtype.items()}
    variables[_INDEX_NAME] = np.frombuffer(index, np.uint8)
    with h5netcdf.File(buffer := BytesIO(), "w") as file:
        file.attrs["pmfield_format"] = FORMAT_VERSION
        file.attrs["kind"] = kind
        file.attrs["checksum"] = _compute_checksum(record)
        for name, array in variables.items():
            file.dimensions[f"{name}_size"] = array.size
            values = array.view(np.int8) if name == "bool" else array
            file.create_variable(name, [f"{name}_size"], data=values)
    return buffer.getvalue()


def _read_group(group: Any) -> Record:
    """Return the variables of a netCDF group and, recursively, its groups."""
    record: Record = {k: _read_group(child) for k, child in group.groups.items()}
    for name, variable in group.variables.items():
        array = np.asarray(variable[...])
        is_boolean = variable.attrs.get("dtype") == "bool"
        record[name] = array.astype(bool) if is_boolean else array
    return record


def _unpack_variables(variables: Record) -> Record:
    def load_value(value: Any) -> Any:
        match value:
            case ["str", shape, strings]:
                return np.array(strings, str).reshape(shape)
            case [dtype, shape, offset]:
                array = variables[dtype][offset : offset + math.prod(shape)]
                return array.astype(dtype, copy=False).reshape(shape)
        return value

    return json.loads(
        variables[_INDEX_NAME].tobytes(),
        object_hook=lambda entries: {k: load_value(v) for k, v in entries.items()},
    )


def _compute_checksum(record: Record) -> int:
    checksum = 0
    for key, value in sorted(record.items()):
        array = np.asarray(
            _compute_checksum(value) if isinstance(value, dict) else value
        )
        if array.dtype.kind in "OU":
            content = "\n".join(map(str, array.ravel())).encode()
        else:
            content = array.astype("<f8").tobytes()
        checksum = zlib.crc32(key.encode() + content, checksum)
    return checksum
