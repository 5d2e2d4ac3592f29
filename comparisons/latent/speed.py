"""The time of a latent fit: against ashr if R is installed, and at a million rows."""

import resource
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from timeit import repeat

import numpy as np
import pandas as pd

import pmfield as pmf
from comparisons.latent.populations import TARGETS, Sample, Target


def build_rows(target: Target, sample: Sample) -> pmf.Likelihoods:
    create = getattr(pmf.Likelihoods, f"from_{target.kind}")
    return create(sample.observed, sample.design)


def time_fit(rows: pmf.Likelihoods, repeat_count: int) -> dict[str, float]:
    """Return the least CPU seconds of the fit, and of the fit with its rows' table."""
    fit = pmf.fit(rows)
    fitting, summarizing = (
        min(repeat(call, timer=time.process_time, number=1, repeat=repeat_count))
        for call in (lambda: pmf.fit(rows), fit.summarize_rows)
    )
    return {"fit": fitting, "with table": fitting + summarizing}


def time_ashr(target: Target, sample: Sample) -> float:
    """Return ashr's least CPU seconds, or NaN without `Rscript`."""
    if not shutil.which("Rscript"):
        return np.nan
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory) / "rows.csv"
        table = pd.DataFrame(sample._asdict()).assign(kind=target.kind)
        table.to_csv(file, index=False)
        command = ["Rscript", str(Path(__file__).with_name("ashr.R")), str(file)]
        return float(subprocess.check_output(command, text=True))


def compare_with_ashr() -> pd.DataFrame:
    """The two sides alternate, so that both meet the same load on the machine."""
    records = []
    for name, target in TARGETS.items():
        sample = target.draw_sample(2000, 0)
        seconds = time_fit(build_rows(target, sample), 3)
        records.append({"target": name, **seconds, "ashr": time_ashr(target, sample)})
    return pd.DataFrame(records)


def measure_million_rows() -> pd.DataFrame:
    """The memory is the peak of this whole process so far, in Linux's units."""
    records = []
    for name in ("sparse_effects", "hospitals", "claims"):
        rows = build_rows(TARGETS[name], TARGETS[name].draw_sample(10**6, 0))
        start = time.process_time()
        fit = pmf.fit(rows)
        seconds = {"fit": time.process_time() - start}
        fit.summarize_rows()
        seconds["with table"] = time.process_time() - start
        gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        records.append({"target": name, **seconds, "GB": gigabytes})
    return pd.DataFrame(records)
