"""Save every kind of result and every public object, with its numerical answers.

Run `python tests/io/write_fixtures.py DIRECTORY` once for each release that changes the
format, with a new directory named `objects_<format version>`. Later releases must read
what it wrote, so never run it on an existing directory. If only some records changed,
name the functions that create them after the directory.

`answers.json` maps each object's name to Python expressions in `x`, the object, and to
their values. An object whose name ends in `_without_rows` is saved only as a file, with
`include_rows=False`, and its answers are those of the loaded file.
"""

import json
import lzma
import pickle
import sys
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

import pmfield as pmf

POINTS = "[0, 0.5, 1, 2, 2.25, 3, 4.5, 9]"
DATES = "['2020-03-06', '2020-03-10 06:00', '2020-03-15']"
PAIRS = "[[1, 1.5], [2, 2], [4, 3]]"
LEVELS = "[0.01, 0.25, 0.5, 0.9, 0.999]"
MAX_CACHED_BYTES = 10**6
MAX_DUPLICATED_BYTES = 10**5  # A larger file gets no pickle, which has the same record.


def list_density_queries(points=POINTS, subject="x"):
    calls = [f"{name}({points})" for name in ("pdf", "cdf", "sf", "pmf")]
    calls += [f"ppf({LEVELS})", f"isf({LEVELS})", "mean()", "std()", "rvs(4, 0)"]
    return [f"{subject}.{call}" for call in (*calls, "hdi(0.8)", "support()")]


def list_fit_queries(points=POINTS, subject="x"):
    calls = [f"band({points})", f"smooth.pdf({points})", f"smooth.cdf({points})"]
    calls += ["quantile([0.1, 0.5, 0.99])", f"survival({points})", "moments()"]
    calls += [f"probability({points}[1], {points}[-1])", "size", "step", "identified"]
    return list_density_queries(points, subject) + [f"{subject}.{c}" for c in calls]


def evaluate_query(expression, subject):
    """Return the value of an expression in `x`, as JSON data."""
    return _as_json(eval(expression, {"x": subject, "np": np, "pmf": pmf}))


def _as_json(value):
    if hasattr(value, "extrapolated"):
        names = "mean", "sd", "extrapolated"
        return _as_json({name: getattr(value, name) for name in names})
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if value is None or isinstance(value, str | bool):
        return value
    if value is pd.NaT:
        return None
    if isinstance(value, datetime):
        value = np.datetime64(value.replace(tzinfo=None))
    elif isinstance(value, timedelta):
        value = np.timedelta64(value)
    array = np.asarray(value)
    if array.dtype.kind == "O":
        return [_as_json(item) for item in array] if array.ndim else str(value)
    if array.dtype.kind == "M":
        array = array - np.datetime64("2020-01-01")
    if array.dtype.kind == "m":
        array = array / np.timedelta64(1, "D")
    return array.tolist()


def create_samples():
    rng = np.random.default_rng(0)
    values = rng.gamma(3, 0.7, 400)
    days = pd.to_timedelta(rng.gamma(9, 1, 80), unit="D").round("s")
    return rng, values, pd.Timestamp("2020-03-01", tz="Europe/Paris") + days


def create_fits():
    rng, values, dates = create_samples()
    few, bounds, coarse = values[:80], (0, None), {"resolution": 0.25}
    days, edges = np.ceil(few), np.array([0, 1, 2, 3, 5, np.inf])
    fits = {
        "plain": pmf.fit(pd.Series(few, name="length"), **coarse),
        "counts": pmf.fit(rng.poisson(1.5, 300), **coarse),
        "rare_counts": pmf.fit(rng.poisson(0.06, 1000), bounds, **coarse),
        "rounded": pmf.fit(values.round(1), bounds, **coarse),
        "heaped": pmf.fit(np.r_[values[:200].round(), values[200:].round(1)], **coarse),
        "atom": pmf.fit(np.r_[np.zeros(40), few], bounds, **coarse),
        "discrete": pmf.fit(few.round(), bounds, ties="discrete", **coarse),
        "duplicated": pmf.fit(rng.choice(few, 200), **coarse),
        "censored": pmf.fit(np.minimum(few, 3), bounds, events=few < 3, **coarse),
        "censored_days": pmf.fit(days, bounds, events=rng.random(80) < 0.7, **coarse),
        "truncated": pmf.fit(few, bounds, truncation=(few / 3, None), **coarse),
        "binned": pmf.fit(
            pmf.Intervals(edges[:-1], edges[1:]),
            bounds,
            counts=np.histogram(values, edges)[0],
            **coarse,
        ),
        "noisy": pmf.fit(few, noise=0.4, order=2, **coarse),
        "weighted": pmf.fit(few, bounds, weights=rng.gamma(2, size=80), **coarse),
        "periodic": pmf.fit(few, (0, 5), periodic=True, **coarse),
        "hours": pmf.fit(values.round(), (0, 6), periodic=True, **coarse),
        "reference": pmf.fit(few, bounds, reference=stats.expon(), **coarse),
        "paper": pmf.fit(few, (0, 12), order=2, ell=1.0, **coarse),
    }
    of_model = ["x.notes", "x.log_evidence", "x.weights", "x.entropy()"]
    of_model += [f"x.log_score({POINTS})"]
    for name, fit in fits.items():
        yield name, fit, list_fit_queries() + of_model
    more = ["x.modes().probabilities", "x.slope([1, 3])", "x.hazard([1, 3])"]
    more += ["x.band([1, 2, 3], simultaneous=True)", "x.draws(5, 0).pdf([1, 3])"]
    yield "default", pmf.fit(few, bounds), list_fit_queries() + of_model + more
    yield "constant", pmf.fit([2, 2, 2]), list_density_queries()
    for name, sample in {
        "dates": dates,
        "whole_days": dates.tz_localize(None).floor("D"),
    }.items():
        yield name, pmf.fit(sample, **coarse), list_fit_queries(DATES) + of_model[:-1]
    zoned = pmf.fit((dates + pd.Timedelta(days=20)).floor("D"), **coarse)
    queries = list_fit_queries("['2020-03-26', '2020-03-30', '2020-04-03']")
    yield "zoned_whole_days", zoned, queries + of_model[:-1]
    yield "fit_without_rows", fits["atom"], list_fit_queries() + of_model
    durations = pmf.fit(dates - dates.min(), **coarse)
    yield "durations", durations, ["x.median()", "x.quantile(0.9)", "x.days.pdf(5)"]


def create_covariate_fits():
    rng, values, dates = create_samples()
    labels, few = np.array(["a", "b"] * 100), values[:80]
    shared = ["x.size", "x.notes", "x.log_evidence", "x.log_bayes_factor", "x.weights"]
    counts = rng.poisson(np.where(labels == "a", 1.0, 2.0))
    groups = pmf.fit_groups(counts, labels, (0, None))
    queries = ["x.relations", "x.shares", "x.contrast('a', 'b')", *shared]
    yield "groups", groups, queries + list_fit_queries(subject="x['b']")
    covariate = np.linspace(0, 1, 80)
    response = (few + 2 * covariate) * (rng.random(80) < 0.7)
    queries = [f"x.{name}({POINTS}, 0.3)" for name in ("pdf", "cdf", "sf")]
    queries += [f"x.ppf({LEVELS}, 0.8)", "x.quantile(0.7, [0.2, 1.1])", "x.dependence"]
    queries += ["x.summary('mean', [0.2, 0.9])", "x.residuals()[:8]", *shared]
    queries += list_fit_queries(subject="x.at(0.5)")[::3]
    yield "conditional", pmf.fit_conditional(response, covariate, (0, None)), queries

    proportions = stats.beta(1 + 5 * covariate, 3).ppf(np.arange(80) * 0.618 % 1 + 1e-3)
    model = pmf.fit_conditional(proportions, covariate, (0, 1))
    assert any("folded root" in name for name in model.weights)
    queries = [f"x.{name}([0.01, 0.4, 0.9], 0.3)" for name in ("pdf", "cdf", "ppf")]
    yield "conditional_proportions", model, queries

    points = np.column_stack([few, np.sqrt(few) + rng.normal(0.5, 0.3, 80)])
    joint = pmf.fit_joint(points)
    queries = [f"x.pdf({PAIRS})", f"x.band({PAIRS})", "x.rvs(3, 0)", "x.levels()"]
    queries += ["x.probability((1, 1), (3, 2.5))", "x.log_dependence", "x.weights"]
    queries += [f"x.marginal(0).cdf({POINTS})", f"x.conditional(1, 2).pdf({POINTS})"]
    yield "joint", joint, [*queries, "x.size", "x.log_evidence", "x.names"]
    yield "joint_without_rows", joint, [*queries, "x.size", "x.log_evidence"]
    yield "joint_draws", joint.draws(6, 0), ["len(x)", f"x.logpdf({PAIRS})"]
    dated = pmf.fit_joint({"length": few.round(1), "date": dates})
    queries = ["x.pdf({'length': [2.0], 'date': np.array(['2020-03-09'], 'M8[s]')})"]
    yield "dated_joint_draws", dated.draws(4, 0), queries


def create_latent_fits():
    rng, values, _ = create_samples()
    few, coarse = values[:60], {"resolution": 0.25}
    shared = [*list_fit_queries(), "x.log_evidence", "x.weights"]
    shared += ["x.summarize_rows().to_numpy(float)[:4]"]
    estimates = pd.Series(rng.normal(few * (rng.random(60) < 0.4), 0.3))
    rows = pmf.Likelihoods.from_normal(estimates.add_prefix("site "), 0.3)
    queries = [*shared, "list(x.summarize_rows().index[:4])", "x.atoms.masses"]
    yield "null", pmf.fit(rows, null=0, **coarse), queries
    yield "likelihoods", rows, ["len(x)", "list(x.index[:4])"]

    source = stats.uniform(-2, 12)
    injections = source.rvs(2000, rng)
    is_detected = rng.random(2000) < (injections + 4) / 14
    selection = pmf.Selection.from_injections(injections[is_detected], source, 2000)
    rows = pmf.Likelihoods.from_samples(rng.normal(few[:, None], 0.3, (60, 40)))
    fit = pmf.fit(rows, selection=selection, **coarse)
    yield "selected", fit, [*shared, "x.estimate_total(1, 4)"]


def create_regressions():
    rng, values, _ = create_samples()
    shared = ["x.size", "x.notes", "x.log_evidence", "x.log_bayes_factor", "x.weights"]
    sites = np.arange(400) % 45
    covariates = pd.DataFrame({"age": rng.random(400), "arm": ["a", "b"] * 200})
    covariates["site"] = [f"site {site}" for site in sites]
    response = values / 2 + 2 * covariates["age"] + (covariates["arm"] == "b")
    response += rng.gamma(4, 0.4, 45)[sites]
    response *= rng.random(400) < 0.5 + 0.45 * covariates["age"]
    model = pmf.fit_conditional(response, covariates, (0, None))
    row = "{'age': 0.3, 'arm': 'b', 'site': 'site 7'}"
    queries = [f"x.{name}({POINTS}, {row})" for name in ("pdf", "cdf", "sf")]
    queries += [f"x.ppf({LEVELS}, {row})", f"x.mean({row})", *shared]
    queries += [f"x.cdf(3, {row} | {{'site': 'unseen'}})", f"x.at({row}).quantile(0.7)"]
    queries += [f"x.at({row}).pmf(0)", "x.effects().to_numpy(float)"]
    yield "conditional_without_rows", model, queries
    yield "several_covariates", model, [*queries, "x.residuals()[:8]"]

    queries = ["x.relations", "x.contrast('a', 'd')", *shared]
    queries += list_fit_queries(subject="x['a']")[::3]
    queries += list_fit_queries(subject="x['d']")[::3]
    labels = np.repeat([*"abcd"], 60)
    multimodal = rng.normal(rng.choice([1.0, 2.0, 3.0, 4.5], 60), 0.03)
    groups = pmf.fit_groups(np.r_[values[:180], multimodal], labels)
    assert groups.contents.inference.distribution.own_fits
    yield "groups_with_own_fit", groups, queries

    groups = pmf.fit_groups(values[:240], labels < "c")
    assert groups.contents.inference.distribution.pooled is not None
    yield "alike_groups", groups, ["x.contrast(False, True)", "x.relations", *shared]

    successes = rng.binomial(8, rng.beta(np.where(labels == "d", 12, 4), 8))
    groups = pmf.fit_groups(pmf.Likelihoods.from_binomial(successes, 8), labels)
    queries = [
        "x['d'].pdf([0.2, 0.6])",
        "x['a'].cdf([0.2, 0.6])",
        *queries[:2],
        *shared,
    ]
    queries += ["x['d'].summarize_rows().to_numpy(float)[:4]"]
    yield "latent_groups", groups, queries


def create_univariate_objects():
    from pmfield.sklearn import FieldDensityEstimator

    _, values, dates = create_samples()
    few, coarse = values[:80], {"resolution": 0.25}
    fit = pmf.fit(np.r_[np.zeros(30), few], (0, None), **coarse)
    intervals = pmf.Intervals(np.floor(few), np.floor(few) + 1)
    yield "intervals", intervals, ["x.lower[:5]", "x.upper[:5]"]
    yield "atoms", fit.atoms, ["x.values", "x.masses"]
    density = pmf.Density(fit.knots, fit.logs, fit.tails, atoms=fit.atoms)
    yield "density", density, list_density_queries()
    queries = ["len(x)", "x.density[:2, :5]", f"x.pdf({POINTS})", "x[3].ppf(0.7)"]
    yield "draws", fit.draws(8, 0), [*queries, "x.summary(pmf.Density.mean)", "x.ell"]
    queries = ["x", "x.interval()", "x.median", "x.draws[:3]", "x - x", "repr(x)"]
    yield "estimate", fit.quantile([0.5, 0.9]), queries
    yield "angle", pmf.fit(few, (0, 5), periodic=True).moments()["mean"], queries
    dated = pmf.fit(dates, **coarse)
    yield "dated_estimate", dated.quantile(0.9), queries
    yield "duration_estimate", dated.moments()["sd"], queries
    queries = ["x.probabilities", "x.positions()", "repr(x)"]
    yield "modes", fit.modes(), queries
    yield "dated_modes", dated.modes(), queries
    estimator = FieldDensityEstimator((0, None)).fit(few[:, None])
    queries = ["x.score_samples([[0.5], [2.0]])", "x.sample(3, 0)", "x.get_params()"]
    yield "estimator", estimator, queries


def create_lattice_objects():
    _, values, dates = create_samples()
    few, grid, ring = values[:80], pmf.Grid(0, 12, 16), pmf.Grid(0, 12, 16, True)
    queries = ["x.centers", "x.widths", "x.length", "x.cells", "x.periodic"]
    yield "grid", grid, [*queries, "x.counts([1, 2.5])", "x == pmf.Grid(0, 12, 16)"]
    uneven = pmf.Grid.for_data(few, (0, None), resolution=0.25)
    yield "uneven_grid", uneven, [*queries, "x.counts([1, 2.5])"]
    dated = pmf.Grid.for_data(dates, resolution=0.25)
    yield "dated_grid", dated, [*queries, "x.calendar.decode(x.centers)"]

    queries = ["x.density", "x.field", "x.variance()", "x.mean_density()", "x.size"]
    queries += ["x.kinetic", "x.data_term", "x.occam()", "x.log_evidence('corrected')"]
    queries += ["x.draws(5, 0).density[:2]", "(x.ell, x.order, x.iterations)"]
    yield "saddle", pmf.saddle(grid.counts(few), grid, 1.0), queries
    yield "periodic_saddle", pmf.saddle(ring.counts(few), ring, 1.5, 2), queries
    scan = pmf.scan(grid.counts(few), grid)
    queries = ["x.ells", "x.log_evidence", "x.weights", "x.ell_star", "x.occam"]
    queries += [f"x.quantile({LEVELS})", "x.mean_density()", "x.draws(5, 0).ell"]
    yield "scan", scan, queries
    yield "from_draws", pmf.Fit.from_draws(scan.draws(50, 0)), list_fit_queries()


def create_diagnostics():
    """Use exact draws as the chain, so that nothing is compiled or sampled by NUTS."""
    from pmfield.diagnostics.plane import PlaneComparison
    from pmfield.lattice.plane import Plane, PlanePosterior, PlaneScan

    few, grid = create_samples()[1][:80], pmf.Grid(0, 8, 5)
    counts = grid.counts(few.clip(max=7.9))
    scan = pmf.scan(counts, grid, method="corrected")
    draws = scan.draws(1200, 0)
    diverging = xr.Dataset({"diverging": (("chain", "draw"), np.zeros((4, 300), bool))})
    trace = xr.DataTree.from_dict({"sample_stats": diverging})
    masses = (draws.density * grid.widths).reshape(4, 300, -1)
    jitter = np.random.default_rng(0).lognormal(0, 0.1, (4, 300))
    chain = pmf.NutsDraws(trace, masses, draws.ell.reshape(4, 300) * jitter, 1.5)
    judge = "x.judge(x.mass[0, :9].mean(axis=0)).differences['density'].distance"
    yield "nuts_draws", chain, ["x.spread", "x.diagnostics.rhat", "x.seconds", judge]
    agreement = chain.judge(scan.mean_density() * grid.widths, None, scan.quantile)
    queries = ["x.verdict", "x.diagnostics.ess_bulk", "x.differences['ell'].distance"]
    yield "agreement", agreement, queries
    names = "distance", "error", "noise_limit", "tolerance", "resolved", "acceptable"
    yield "difference", agreement.differences["density"], [f"x.{n}" for n in names]
    queries = ["x.verdict", "x.distances.distance", "x.ells", "list(x.trace.children)"]
    yield "comparison", pmf.NutsComparison.of(counts, grid, 1, chain), queries

    plane, rng = Plane((pmf.Grid(0, 2, 2), pmf.Grid(0, 3, 3))), np.random.default_rng(0)
    counts = np.array([30.0, 20, 5, 10, 25, 40])
    masses, ells = rng.dirichlet(counts, (4, 300)), rng.lognormal(-1, 0.5, (4, 300))
    log_base = np.log(np.ones(6) / 6)
    posterior = PlanePosterior(plane, 2, counts, log_base, plane.build_basis(5))
    chain = pmf.NutsDraws(trace, masses, ells)
    yield "plane_comparison", PlaneComparison(chain, PlaneScan(posterior)), queries


def write_fixtures(output_directory, function_names=()):
    output_directory.mkdir()
    answers = {}
    for create in (
        create_fits,
        create_covariate_fits,
        create_latent_fits,
        create_regressions,
        create_univariate_objects,
        create_lattice_objects,
        create_diagnostics,
    ):
        if function_names and create.__name__ not in function_names:
            continue
        for name, subject, queries in create():
            path = output_directory / "result.nc"
            include_rows, files = not name.endswith("_without_rows"), {}
            if include_rows:
                files["pickle"] = pickle.dumps(subject)
            else:
                subject.save(path, include_rows=False)
            saved = subject if include_rows else pmf.load(path)
            answers[name] = {query: evaluate_query(query, saved) for query in queries}
            if include_rows:
                # The queries fill cached properties, which some classes also pickle.
                cached = pickle.dumps(subject)
                if cached != files["pickle"] and len(cached) < MAX_CACHED_BYTES:
                    files["cached.pickle"] = cached
                if hasattr(subject, "save"):
                    subject.save(path)
            if path.exists():
                files["nc"] = path.read_bytes()
                path.unlink()
                if len(files["nc"]) > MAX_DUPLICATED_BYTES:
                    files = {"nc": files["nc"]}
            for suffix, content in files.items():
                path = output_directory / f"{name}.{suffix}.xz"
                path.write_bytes(lzma.compress(content))
    (output_directory / "answers.json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]), sys.argv[2:])
