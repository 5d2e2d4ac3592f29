"""Every public callable has a complete numpydoc docstring and a typed signature."""

import inspect
from annotationlib import Format
from functools import cached_property
from typing import Any

import pymc as pm
from numpydoc.docscrape import NumpyDocString

import pmfield as pmf
import pmfield.sklearn

PYMC_HOOKS = {"rv_op"}  # Only PyMC calls these.


def is_defined_in_package(value):
    return str(getattr(value, "__module__", None)).startswith("pmfield")


def list_public_objects():
    """Return the public functions and classes, and the classes' public members."""
    public = [getattr(pmf, name) for name in dir(pmf)]
    public += [
        cls
        for name, cls in inspect.getmembers(pmfield.sklearn, inspect.isclass)
        if cls.__module__ == "pmfield.sklearn" and not name.startswith("_")
    ]
    objects = {value.__qualname__: value for value in public}
    for cls in filter(inspect.isclass, public):
        for name, member in inspect.getmembers(cls):
            function = get_function(member)
            is_method = inspect.isroutine(function) and is_defined_in_package(function)
            if is_method and not name.startswith("_") and name not in PYMC_HOOKS:
                objects[function.__qualname__] = member
    return objects


def get_function(member):
    """Return the getter of a property, or else `member` itself."""
    if isinstance(member, property):
        return member.fget
    return member.func if isinstance(member, cached_property) else member


def list_documented_parameters(docstring):
    return {
        name.strip(" *\\")
        for section in ("Parameters", "Other Parameters", "Attributes")
        for entry in docstring[section]
        for name in (entry.name or entry.type).split(",")
    }


def find_gaps(member):
    """Yield each omission from the docstring or the annotations of `member`."""
    function = get_function(member)
    docstring = NumpyDocString(inspect.getdoc(member) or "")
    if not any(docstring["Summary"]):
        yield "summary"
    # A result class is built by a function, and a distribution's constructor is
    # PyMC's, which passes its arguments to `dist`.
    if inspect.isclass(member) and (
        not docstring["Parameters"] or issubclass(member, pm.Distribution)
    ):
        return
    signature = inspect.signature(function, annotation_format=Format.STRING)
    documented = {"self", "cls", *list_documented_parameters(docstring)}
    for name, parameter in signature.parameters.items():
        is_variadic = parameter.kind in (
            parameter.VAR_POSITIONAL,
            parameter.VAR_KEYWORD,
        )
        if not (name in documented or name.startswith("_") or is_variadic):
            yield f"parameter {name}"
    if inspect.isclass(member):
        return
    returns = signature.return_annotation
    if returns is signature.empty or "Any" in returns.split(" | "):
        yield "return type"
    is_property = function is not member
    if not (is_property or returns == "None" or docstring["Returns"]):
        yield "Returns section"


def test_public_objects_are_documented_and_typed():
    objects = list_public_objects()
    assert {"fit", "GroupFits.contrast", "GroupFits.relations"} <= set(objects)
    gaps = {name: list(find_gaps(member)) for name, member in objects.items()}
    assert {name: missing for name, missing in gaps.items() if missing} == {}


def test_gaps_are_detected():
    def scale(x, factor) -> Any:
        """Scale `x`.

        Parameters
        ----------
        x : float
            The value.
        """

    expected = ["parameter factor", "return type", "Returns section"]
    assert list(find_gaps(scale)) == expected
