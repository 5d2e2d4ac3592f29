"""Write a file, a pickle and the answers for each kind of fit, with pmfield 0.1.0.

Run it only with that release. The tests read what it wrote.
"""

import gzip
import json
import pickle
from pathlib import Path

import numpy as np
from scipy import stats

import pmfield as pmf

rng = np.random.default_rng(0)
x = rng.gamma(2, 1, 150)
habit = rng.choice([1, 5], 3000, p=[0.7, 0.3])
FITS = {
    "plain": pmf.fit(x),
    "breaks": pmf.fit(np.r_[rng.random(300), rng.uniform(0.2, 0.4, 300)], (0, 1)),
    "circle": pmf.fit(x.round(1), (0, 5), periodic=True),
    "rounded": pmf.fit((2 * x).round()),
    "heaped": pmf.fit((rng.gamma(9, 4, 3000) / habit).round() * habit, (0, None)),
    "duplicated": pmf.fit(rng.choice(x, 600)),
    "weighted": pmf.fit(x, weights=rng.random(150), order=2, warp="asinh"),
    "noisy": pmf.fit(x[:60], noise=0.4, order=2),
    "survival": pmf.fit(
        pmf.Intervals(x[:60], np.where(x[:60] > 3, np.inf, x[:60])),
        (0, None),
        truncation=(x[:60] / 3, None),
    ),
    "reference": pmf.fit(x, (0, None), reference=stats.expon(0, 2)),
    "paper": pmf.fit(x, (0, 12), order=2, ell=1.0, resolution=0.25),
    "wrong_masses": pmf.fit(
        pmf.Intervals([0, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5, np.inf]),
        (0, None),
        counts=[300, 150, 30, 5, 1, 500],
    ),
}

answers = {}
for name, fit in FITS.items():
    path = Path(__file__).with_name(f"{name}.nc")
    fit.save(path)
    for target, content in (
        (f"{name}.nc.gz", path.read_bytes()),
        (f"{name}.pickle.gz", pickle.dumps(fit)),
    ):
        path.with_name(target).write_bytes(gzip.compress(content, mtime=0))
    path.unlink()
    points = fit.ppf([0.02, 0.3, 0.6, 0.9])
    answers[name] = {
        "points": points.tolist(),
        "pdf": fit.pdf(points).tolist(),
        "band": np.array(fit.band(points)).tolist(),
        "median": [float(fit.quantile(0.5).mean), float(fit.quantile(0.5).sd)],
        "log_evidence": fit.log_evidence,
        "log_departure": fit.log_departure if name == "reference" else None,
        "weights": fit.weights,
        "size": fit.size,
        "step": fit.step,
        "identified": fit.identified,
        "notes": fit.notes,
    }
Path(__file__).with_name("answers.json").write_text(json.dumps(answers) + "\n")
