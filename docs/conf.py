"""Sphinx configuration. `make docs` builds the site in build/html.

The source directory is the repository, so that the pages' relative links work both
there and on the site. The reference and the gallery are generated in docs/generated.
"""

import ast
import inspect
import pkgutil
import re
import shutil
from importlib.metadata import version as get_version
from pathlib import Path

import pmfield

ROOT = Path(__file__).parents[1]
GENERATED_DIRECTORY = ROOT / "docs" / "generated"
# Public objects that are not attributes of the package.
OTHER_PUBLIC_NAMES = [
    "pmfield.bivariate.draws.JointDraws",
    "pmfield.bivariate.regions.Region",
    "pmfield.diagnostics.agreement.Agreement",
    "pmfield.pymc.guide_data",
    "pmfield.results.modes.Modes",
    "pmfield.results.plane.PlaneFit",
    "pmfield.sklearn.FieldDensityEstimator",
    "pmfield.sklearn.FieldDensityRegressor",
]

project = "pmfield"
release = get_version("pmfield")
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**", "comparisons/data/*.md"]
exclude_patterns = [".*", "build"]
html_theme = "sphinx_book_theme"
html_title = "pmfield"
html_show_copyright = False
myst_heading_anchors = 3
default_role = "py:obj"
autosummary_generate = False
autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_use_ivar = True
napoleon_use_rtype = False


def write_page(name, text):
    path = GENERATED_DIRECTORY / name
    # Sphinx reads a page again whenever its modification time changes.
    if not path.exists() or path.read_text("utf-8") != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")


def format_title(text):
    return f"{text}\n{'=' * len(text)}\n\n"


def format_directive(name, options, lines):
    body = "".join(f"   {line}\n" for line in [*options, "", *lines])
    return f".. {name}\n{body}\n"


def write_reference():
    """Write a page for each public name, and a table of their summaries."""
    names = [*(f"pmfield.{name}" for name in dir(pmfield)), *OTHER_PUBLIC_NAMES]
    sections = {"Functions": [], "Classes": [], "PyMC distributions": []}
    for name in names:
        value = pkgutil.resolve_name(name)
        if not inspect.isclass(value):
            section, directive, options = "Functions", "autofunction", []
        else:
            section = "PyMC distributions" if hasattr(value, "dist") else "Classes"
            directive, options = "autoclass", [":members:", ":inherited-members:"]
        sections[section].append(name)
        title = format_title(name.rpartition(".")[2])
        body = format_directive(f"{directive}:: {name}", options, [])
        write_page(f"reference/{name}.rst", title + body)
    text = format_title("Reference")
    for section, members in sections.items():
        text += f"{section}\n{'-' * len(section)}\n\n"
        summaries = [f"~{name}" for name in members]
        text += format_directive("autosummary::", [":signatures: none"], summaries)
        text += format_directive("toctree::", [":hidden:"], members)
    write_page("reference/index.rst", text)


def write_gallery():
    """Write a page for each example, with its figure if docs/figures has one."""
    index = "# Gallery\n\n```{toctree}\n:hidden:\n:glob:\n*\n```\n\n"
    for script in sorted((ROOT / "examples").glob("*.py")):
        docstring = ast.get_docstring(ast.parse(script.read_text("utf-8")))
        summary, name = docstring.partition("\n")[0], script.stem
        title = name.replace("_", " ").capitalize()
        figure = f"/docs/figures/{name}.png"
        image = f"![{summary}]({figure})" if (ROOT / figure[1:]).exists() else ""
        source = f"```{{literalinclude}} /examples/{script.name}\n```"
        write_page(
            f"gallery/{name}.md", f"# {title}\n\n{docstring}\n\n{image}\n\n{source}\n"
        )
        index += f"## [{title}]({name}.md)\n\n{summary}\n\n{image}\n\n"
    write_page("gallery/index.md", index)


def append_contents(app, page, source):
    """Give the site the order of the README's table of pages."""
    if page == root_doc:
        table = source[0].partition("\n## Manual\n")[2]
        pages = re.findall(r"\((docs/\w+)\.md\)", table)
        pages += [
            "docs/generated/gallery/index",
            "docs/generated/reference/index",
            "CHANGELOG",
            "comparisons/data/SOURCES",
        ]
        source[0] += "\n```{toctree}\n:hidden:\n" + "\n".join(pages) + "\n```\n"


def skip_foreign_member(app, kind, name, member, is_skipped, options):
    """Omit the methods that a class inherits from another library."""
    function = getattr(member, "fget", getattr(member, "func", member))
    module = getattr(function, "__module__", None) or ""
    is_pymc_hook = name in ("rv_op", "rv_type")
    return None if module.startswith("pmfield") and not is_pymc_hook else True


def escape_docstring(app, kind, name, value, options, lines):
    """Keep a starred shape from starting emphasis, and "Eq." from ending a summary."""
    for index, line in enumerate(lines):
        if re.search(r"\bshape \(", line):
            line = re.sub(r"(?<=[( ])\*(?=\w)", r"\\*", line)
        lines[index] = line.replace("Eq. ", "equation ")


def copy_start_page(app, error):
    if error is None:
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app):
    write_reference()
    write_gallery()
    app.connect("source-read", append_contents)
    app.connect("autodoc-skip-member", skip_foreign_member)
    app.connect("autodoc-process-docstring", escape_docstring)
    app.connect("build-finished", copy_start_page)
