"""The package's dependencies: on other libraries, and between its own modules."""

import ast
import re
import sys
import tomllib
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import pmfield

PACKAGE_DIRECTORY = Path(pmfield.__file__).parent
# A module may import only from its own layer and from earlier ones.
LAYERS = [
    "kernels",
    "validation",
    "progress",
    "data",
    "core",
    "inference",
    "lattice",
    "univariate",
    "pymc",
    "diagnostics",
    "plotting",
    "io",
    "results",
    "fitting",
    "regression",
    "bayes_factor",
    "bivariate",
    "posterior",
    "transport",
    "loading",
    "__init__",
    "sklearn",
]
OPTIONAL_LIBRARIES = {"dask", "jax", "sklearn"}


@cache
def parse_modules():
    """Return each module's syntax tree. A package's is that of its `__init__.py`."""
    trees = {}
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        parts = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
        name = ".".join(parts).removesuffix(".__init__")
        trees[name] = ast.parse(path.read_text("utf-8"))
    return trees


def find_imports(tree, include_dynamic=True):
    """Yield the modules that are imported anywhere, within functions too.

    Not included are the "module:name" strings that `io` resolves to load a result.
    """
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                assert level == 0, f"line {node.lineno} has a relative import"
                for alias in aliases:
                    submodule = f"{module}.{alias.name}"
                    yield submodule if submodule in parse_modules() else module
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                if include_dynamic and ast.unparse(function).endswith("import_module"):
                    yield name


def build_import_graph(include_dynamic=True):
    modules = parse_modules()
    return {
        name: set(find_imports(tree, include_dynamic)) & set(modules)
        for name, tree in modules.items()
    }


def get_layer(module):
    return module.split(".")[1] if "." in module else "__init__"


def test_every_package_and_top_level_module_has_a_layer():
    assert set(map(get_layer, parse_modules())) == set(LAYERS)


def test_imported_libraries_are_the_declared_dependencies():
    pyproject = (PACKAGE_DIRECTORY.parent / "pyproject.toml").read_text("utf-8")
    declared = {
        re.match(r"[\w-]+", requirement)[0].replace("-", "_")
        for requirement in tomllib.loads(pyproject)["project"]["dependencies"]
    }
    imported = {
        name.partition(".")[0]
        for tree in parse_modules().values()
        for name in find_imports(tree)
    }
    imported -= {*sys.stdlib_module_names, *OPTIONAL_LIBRARIES, "pmfield"}
    assert imported == declared


def test_imports_have_no_cycle():
    # A plugin that `import_module` loads may import the module that loads it.
    graph = build_import_graph(include_dynamic=False)
    assert set(TopologicalSorter(graph).static_order()) == set(graph)


def test_modules_import_only_from_earlier_layers():
    upward_imports = [
        (module, imported)
        for module, imports in build_import_graph().items()
        for imported in imports
        if LAYERS.index(get_layer(imported)) > LAYERS.index(get_layer(module))
    ]
    assert upward_imports == []


@pytest.mark.parametrize(
    "source",
    [
        "import pmfield.fitting",
        "from pmfield import fitting",
        "def f():\n    from pmfield.fitting import fit",
        "importlib.import_module('pmfield.fitting')",
    ],
)
def test_every_form_of_import_is_detected(source):
    assert list(find_imports(ast.parse(source))) == ["pmfield.fitting"]
