"""Open pickles of formats 1 to 4, whose classes and functions have since moved.

A pickle names each class by its import path. `register_moved_modules` makes the
released paths resolve to today's object, or to a class below that reads the released
attributes and builds today's object from them.
"""

import sys
from functools import partial
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import numpy as np

from pmfield.io.loading import restore
from pmfield.io.storage import Record, normalize_record


class _Fields(tuple[Any, ...]):
    """The fields of a private named tuple."""

    def __new__(cls, *fields: Any) -> _Fields:
        return super().__new__(cls, fields)


class _Attributes:
    """The attributes of a private object."""


class _Converted:
    """An object that turns into today's equivalent when its state is unpickled."""

    def convert(self, state: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __setstate__(self, state: dict[str, Any]) -> None:
        converted = self.convert(state)
        vars(self).update(vars(converted))
        self.__class__ = type(converted)


class _Saddle(_Converted):
    def convert(self, state: dict[str, Any]) -> Any:
        _, rotated_counts, _ = state["_data"]
        counts = np.roll(rotated_counts, state["_seam"])
        solve = resolve_name("pmfield:saddle")
        return solve(counts, state["grid"], state["ell"], state["order"])


class _Scan(_Converted):
    def convert(self, state: dict[str, Any]) -> Any:
        keys = "grid", "order", "method", "ells", "kinetic", "data_term", "occam"
        return resolve_name("pmfield:Scan")(*map(state.get, keys), state["_counts"])


class _PlaneScan(_Converted):
    def convert(self, state: dict[str, Any]) -> Any:
        from pmfield.lattice.plane import Plane, PlanePosterior, PlaneScan

        old = state["posterior"]
        plane = Plane(old.plane.grids)
        return PlaneScan(
            PlanePosterior(plane, old.order, old.counts, old.log_base, old.basis)
        )


class _JointDraws(_Converted):
    def convert(self, state: dict[str, Any]) -> Any:
        inference, ensemble = state["_inference"], state["_ensemble"]
        components = inference[0].components
        keys = "slots", "shifts", "wobbles", "log_areas"
        batches = [
            {"component_index": components.index(batch.component)}
            | {key: getattr(batch, key) for key in keys}
            for batch in ensemble.batches
        ]
        restore_draws = resolve_name("pmfield.bivariate.records:restore_draws")
        return restore_draws(_encode_joint(inference), ensemble.size, batches)


def _encode_joint(inference: _Fields) -> Record:
    """Return the format 3 record of a joint fit, from the object graph of its draws."""
    average, (units, swapped), names, size, log_evidence, log_dependence = inference[:6]
    steps, observations, shown, time_encodings, omitted = inference[6:]
    record = {
        "size": size,
        "log_evidence": log_evidence,
        "log_dependence": log_dependence,
        "shown": shown,
        "weights": average.weights,
        "swapped": swapped,
        "omitted": omitted,
    }
    for axis, margin in enumerate(average.margins):
        record[f"column_{axis}"] = {
            "name": names[axis],
            "step": steps[axis],
            "calendar": _label("kind zone origin cyclic", time_encodings[axis][:4]),
            "observations": _label(
                "exact measured intervals windows", observations[axis]
            ),
        }
        support, *location = units[axis]
        record[f"axis_{axis}"] = {
            "unit": _label("start centre scale", location)
            | {"support": _label("lower upper periodic", support)},
            "margin": _select("knots logs tails periodic", margin.density),
            # The draws of a margin were computed only if some batch used them.
            "wobble": getattr(
                margin, "wobble", np.zeros((1, margin.density.logs.size))
            ),
        }
    for index, component in enumerate(average.components):
        base = component.base
        keys = "order coefficients spread centre log_area ceiling"
        record[f"component_{index}"] = _select(keys, component) | {
            "kind": base.kind,
            "base": _select(base.keys, base),
            "highest": component.waves.highest if component.waves else 0,
        }
    return normalize_record(record)


def _label(keys: str, values: Any) -> Record:
    return dict(zip(keys.split(), values, strict=True))


def _select(keys: str, instance: Any) -> Record:
    return {key: getattr(instance, key) for key in keys.split()}


class _Copula:
    kind, keys = "copula", "rho"


class _Curve:
    kind, keys = "curve", "lead span coefficients"


class _Mixture:
    kind, keys = "mixture", "ellipses degrees frame"


def _restore_format_1(variables: dict[str, Any]) -> Any:
    version = variables.pop("format_version")
    arrays = {name: array for name, (_, array) in variables.items()}
    return restore("fit", normalize_record(arrays), version)


def _restore_groups(record: Record, version: int, labels: list[Any]) -> Any:
    return restore("groups", record | {"labels": labels}, version)


# For each module that no longer exists, its pickled names. A string is an import path.
_MOVED_MODULES: dict[str, dict[str, Any]] = {
    "backend": {},
    "backend.plane": {
        "Plane": _Attributes,
        "PlanePosterior": _Attributes,
        "PlaneSaddle": _Fields,
        "PlaneScan": _PlaneScan,
    },
    "backend.saddle": {"Saddle": _Saddle},
    "backend.scan": {"Scan": _Scan},
    "conditional": {},
    "conditional.groups": {"restore_groups": _restore_groups},
    "conditional.model": {"restore_conditional": partial(restore, "conditional")},
    "data.dates": {"Calendar": "pmfield.data.time_encoding:TimeEncoding"},
    "data.records": {"Observations": _Fields, "Rows": _Fields},
    "estimator": {},
    "estimator.result": {"_from_record": _restore_format_1},
    "joint": {},
    "joint.average": {"Average": _Attributes},
    "joint.bases": {},
    "joint.bases.copula": {"Copula": _Copula},
    "joint.bases.curve": {"Curve": _Curve},
    "joint.bases.mixture": {"Mixture": _Mixture},
    "joint.columns": {"wobble": _Attributes},  # A function that is never called.
    "joint.component": {"Component": _Attributes},
    "joint.ensemble": {"Batch": _Attributes, "Ensemble": _Attributes},
    "joint.inference": {"Inference": _Fields},
    "joint.margin": {"Margin": _Attributes},
    "joint.result": {
        "JointDraws": _JointDraws,
        "restore_joint": lambda record, version: restore("joint", record, version),
    },
    "joint.units": {"Unit": _Fields, "Units": _Fields},
    "joint.waves": {"Waves": _Attributes},
    "kernels.chain": {"Chain": _Fields, "Factor": _Fields},
    "kernels.newton": {"Poisson": _Fields},
    "kernels.quadrature": {"Quadrature": _Fields},
    "solvers": {},
    "solvers.propagation": {"Propagation": _Fields},
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        target = _MOVED_MODULES[self.__name__.removeprefix("pmfield.")].get(name)
        if target is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return resolve_name(target) if isinstance(target, str) else target


def register_moved_modules() -> None:
    """Add the released module paths to `sys.modules`.

    Their parent packages are added too, because `pickle` imports those first.
    """
    for name in _MOVED_MODULES:
        sys.modules[f"pmfield.{name}"] = _MovedModule(f"pmfield.{name}")
