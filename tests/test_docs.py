"""Run each page's Python snippets in one namespace, and compare what they print."""

import re
from decimal import Decimal
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NUMBER = re.compile(r"(-?\d+(?:\.\d+)?(?:e[+-]?\d+)?)")
RUNS_NUTS = re.compile(r"\.sample\(|\.check\(|compare_with_nuts\(")
RELATIVE_TOLERANCE = 0.01
# A chain differs between machines even with a seed, so it has Monte Carlo error.
NUTS_RELATIVE_TOLERANCE = 0.1


def read_snippets(page):
    """Return the code of each snippet, and the output that the page shows under it."""
    pattern = r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    return re.findall(pattern, page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def is_number_close(actual, expected, relative_tolerance):
    """Allow one unit in the last digit of `expected`, or the relative tolerance."""
    actual, expected = Decimal(actual), Decimal(expected)
    last_digit = Decimal(10) ** expected.as_tuple().exponent
    tolerance = max(last_digit, abs(expected) * Decimal(relative_tolerance))
    return abs(actual - expected) <= tolerance


def is_output_close(actual, expected, relative_tolerance=RELATIVE_TOLERANCE):
    """Whether the text is equal apart from whitespace, and the numbers are close."""
    actual, expected = (NUMBER.split(text) for text in (actual, expected))
    actual_words, expected_words = (
        [text.split() for text in tokens[::2]] for tokens in (actual, expected)
    )
    return actual_words == expected_words and all(
        is_number_close(*pair, relative_tolerance)
        for pair in zip(actual[1::2], expected[1::2], strict=True)
    )


@pytest.mark.parametrize(
    ("actual", "is_close"),
    [
        ("mean  0.05 of 500", True),
        ("mean 0.06 of 504", True),
        ("mean 0.07 of 500", False),
        ("mean -0.05 of 500", False),
        ("mean 0.05 of 510", False),
        ("mode 0.05 of 500", False),
        ("mean nan of 500", False),
    ],
)
def test_output_comparison(actual, is_close):
    assert is_output_close(actual, "mean 0.05 of 500") == is_close


@pytest.mark.parametrize(
    "page", [page for page in PAGES if read_snippets(page)], ids=lambda page: page.name
)
def test_snippets_print_the_documented_output(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    mismatches = []
    for code, expected in read_snippets(page):
        exec(compile(code, page.name, "exec"), namespace)
        actual = capsys.readouterr().out
        if RUNS_NUTS.search(code):
            # The first line is the answer. Those after it are the chain's diagnostics.
            first_lines = (text.partition("\n")[0] for text in (actual, expected))
            is_close = is_output_close(*first_lines, NUTS_RELATIVE_TOLERANCE)
        else:
            is_close = is_output_close(actual, expected)
        if expected and not is_close:
            mismatches.append(f"{page.name} shows:\n{expected}It printed:\n{actual}")
    plt.close("all")
    if mismatches:
        pytest.fail("\n".join(mismatches), pytrace=False)


def test_relative_links_exist():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
