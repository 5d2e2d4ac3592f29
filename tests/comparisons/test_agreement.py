import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import signal, stats

import pmfield as pmf

ALPHA = np.array([30.0, 10, 5, 20, 8, 40])
MEAN = ALPHA / ALPHA.sum()
MARGINALS = stats.beta(ALPHA, ALPHA.sum() - ALPHA)
BAND = MARGINALS.ppf([[0.05], [0.95]])
ELL = stats.lognorm(0.5)


def make_chain(seed=0, diverging=0, shift=0.0, draws=1000):
    """Autocorrelated draws whose marginal distributions are known."""
    rng = np.random.default_rng(seed)
    white = rng.standard_normal((4, draws, 7))
    normal = signal.lfilter([np.sqrt(1 - 0.4**2)], [1, -0.4], white, axis=1)
    normal[0] += shift
    # Interpolated, because the beta quantile function is slow.
    knots = np.linspace(-6, 6, 400)
    table = MARGINALS.ppf(stats.norm.cdf(knots)[:, None])
    mass = [np.interp(normal[..., i], knots, table[:, i]) for i in range(6)]
    flags = np.arange(4 * draws).reshape(4, -1) < diverging
    stats_group = xr.Dataset({"diverging": (("chain", "draw"), flags)})
    trace = xr.DataTree.from_dict({"sample_stats": stats_group})
    return pmf.NutsDraws(trace, np.stack(mass, -1), np.exp(0.5 * normal[..., 6]))


def test_distance_of_exact_answers_matches_the_monte_carlo_error():
    differences = []
    for seed in range(40):
        other = np.concatenate(make_chain(1000 + seed, draws=250).mass)
        agreement = make_chain(seed).judge(MEAN, None, ELL.ppf, mass_draws=other)
        if agreement.differences:
            assert agreement.verdict == "agrees"
            differences.append(list(agreement.differences.values()))
    assert len(differences) > 35
    for replicates in zip(*differences, strict=True):
        ratio = np.mean([d.distance for d in replicates]) / np.mean(
            [d.error for d in replicates]
        )
        assert ratio == pytest.approx(1, abs=0.2)
        assert sum(d.resolved for d in replicates) <= 3


@pytest.mark.parametrize(
    ("name", "wrong_answers"),
    [
        ("density", {"mass": MEAN + 0.2 * MARGINALS.std()}),
        ("band", {"band": MEAN + 0.75 * (BAND - MEAN)}),
        ("ell", {"ell_quantile": lambda q: 1.15 * ELL.ppf(q)}),
        ("density", {"mass": MEAN * np.nan}),
    ],
)
def test_a_wrong_answer_is_reported_by_name(name, wrong_answers):
    correct_answers = {"mass": MEAN, "band": BAND, "ell_quantile": ELL.ppf}
    agreement = make_chain().judge(**correct_answers | wrong_answers)
    assert agreement.verdict == "differs"
    assert f"differs from NUTS in: {name}." in repr(agreement)


@pytest.mark.parametrize(
    ("chain_options", "reason"),
    [
        ({"diverging": 10}, "10 of 4000 draws diverged"),
        ({"shift": 0.6}, "R-hat"),
        ({"draws": 100}, "ESS"),
    ],
)
def test_a_failed_chain_is_not_used(chain_options, reason):
    agreement = make_chain(**chain_options).judge(MEAN)
    assert (agreement.verdict, agreement.differences) == ("inconclusive", {})
    assert reason in repr(agreement).splitlines()[0]


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ({}, "Nothing to judge"),
        ({"mass": MEAN[1:]}, "shape"),
        ({"band": BAND, "mass_draws": BAND}, "not both"),
        ({"mass_draws": BAND}, "20 rows"),
        ({"band": BAND, "prob": 90}, "prob"),
    ],
)
def test_bad_answers_raise(answers, message):
    with pytest.raises(ValueError, match=message):
        make_chain().judge(**answers)


def test_nuts_agrees_with_a_conjugate_posterior_after_the_data_change():
    with pm.Model() as model:
        counts = pm.Data("counts", np.ones(6))
        mass = pm.Dirichlet("mass", np.ones(6))
        pm.Potential("likelihood", counts @ pm.math.log(mass))
    with pytest.raises(ValueError, match="no variable named"):
        pmf.NutsReference(model)
    reference = pmf.NutsReference(model, ell=None)
    assert reference.sample(random_state=0).judge(MEAN).verdict == "differs"
    run = reference.sample(random_state=0, data={"counts": ALPHA - 1}, cores=1)
    assert run.judge(MEAN, BAND).verdict == "agrees"
    assert np.array_equal(reference.sample(random_state=0, cores=2).mass, run.mass)
    assert reference.sample(20, 0, attempts=2).diagnostics.draws == 4 * 40
