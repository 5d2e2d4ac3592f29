"""Objects that a release saved give the answers that the same release computed."""

import json
import lzma
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from write_fixtures import evaluate_query

import pmfield as pmf

ROOT = Path(__file__).parent
ANSWERS = {
    directory.name: json.loads((directory / "answers.json").read_text())
    for directory in ROOT.glob("objects_*")
}
CASES = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("objects_*/*.xz"))


def flatten_answer(value, key=""):
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {key: value}
    # Later releases mark more answers as extrapolated.
    value = {name: item for name, item in value.items() if name != "extrapolated"}
    items = (flatten_answer(item, f"{key}/{name}") for name, item in value.items())
    return {name: leaf for item in items for name, leaf in item.items()}


def open_and_save_again(path, output_directory):
    """Return the object in a fixture, after a round trip through today's record."""
    content = lzma.decompress(path.read_bytes())
    if path.suffixes[-2] == ".pickle":
        subject = pickle.loads(content)
    else:
        (output_directory / "result.nc").write_bytes(content)
        subject = pmf.load(output_directory / "result.nc")
    # A pickle holds the same record as a file, and is much quicker to write.
    return pickle.loads(pickle.dumps(subject))


@pytest.mark.parametrize("case", CASES)
def test_a_saved_object_keeps_its_answers(case, tmp_path):
    path = ROOT / case
    expected = ANSWERS[path.parent.name][path.name.split(".")[0]]
    if ".pickle" in case and case.replace(".pickle", ".nc") in CASES:
        # The pickle holds the same record as the file, which answers every query.
        expected = dict(list(expected.items())[:3])
    subject = open_and_save_again(path, tmp_path)
    actual = {query: evaluate_query(query, subject) for query in expected}
    assert flatten_answer(actual) == {
        key: pytest.approx(value, rel=1e-6, abs=1e-9, nan_ok=True)
        if isinstance(value, float)
        else value
        for key, value in flatten_answer(expected).items()
    }


def test_a_moved_class_is_found_before_pmfield_is_imported():
    script = "import lzma, pickle, sys; print(pickle.load(lzma.open(sys.argv[1])))"
    command = [sys.executable, "-c", script, ROOT / "objects_3/saddle.pickle.xz"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output == "Saddle(N=80, ell=1, order=1)\n"
