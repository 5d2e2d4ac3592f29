"""Run every script in examples/ as `NAME.py --quick --output DIRECTORY`.

A script must write `DIRECTORY/NAME.png`. `check_NAME` receives its global variables.
"""

import runpy
import sys
from pathlib import Path

import arviz as az
import pytest

SCRIPTS = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


def is_covered(draws, truth):
    return draws.quantile(0.01) < truth < draws.quantile(0.99)


def check_density_check(ranking, **_):
    assert ranking.index[0] == "field"


def check_regression_errors(slopes, least_squares, idata, **_):
    assert is_covered(idata.posterior["slope"], 2)
    assert slopes.std() < 0.5 * least_squares.stderr


def check_partial_pooling(pooled_error, separate_error, **_):
    assert pooled_error < 0.8 * separate_error


def check_signal_background(idata, **_):
    assert is_covered(idata.posterior["fraction"], 0.05)
    assert not is_covered(idata.posterior["fraction"], 0.01)


def check_synaptic_currents(ratio, **_):
    lower, upper = ratio.interval()
    assert 1.7 < lower < 2 < upper < 2.3


def check_survival(women, men, **_):
    for median, kaplan_meier in ((women, 85.1), (men, 84.1)):
        lower, upper = median.interval()
        assert lower < kaplan_meier < upper


def check_four_leptons(mode_probability, bayes_factors, idata, **_):
    assert 0.2 < mode_probability < 0.95
    assert bayes_factors[4] < bayes_factors[2] < 20
    assert is_covered(idata.posterior["strength"], 1)


def check_coal_waits(joint, medians, **_):
    assert joint.log_dependence > 3
    assert medians[1870].interval()[1] < medians[1920].interval()[0]


def check_lives_by_group(by_age, **_):
    assert by_age.interval()[0] > 0


def check_lives_by_age(model, medians, **_):
    assert model.dependence["none"] < 0.01
    assert medians.interval()[0][0] > medians.interval()[1][1]


def check_centiles_by_age_and_sex(scores, **_):
    young_woman, old_woman, young_man, old_man = scores
    # Among the table's women of 51 to 59, the rank of 1.3 has a z-score of 1.97.
    assert abs(young_woman - 1.97) < 0.3
    assert young_woman > max(old_woman, young_man) > old_man


def check_adjusted_comparison(crude, adjusted, **_):
    lower, upper = adjusted.interval()
    assert crude < adjusted.mean and 1.5 < lower < upper < 4.5


def check_shared_shape(medians, age, group, sexes, **_):
    for k, sex in enumerate(sexes):
        lower, upper = medians[sex].interval(0.99)
        assert lower < age[group == k].median() < upper


def check_censored_regression(idata, **_):
    assert idata.posterior["per_decade"].quantile(0.99) < 0


def check_noisy_population(population_sd, estimates, noise_sd, **_):
    lower, upper = population_sd.interval()
    assert lower < (estimates.var() - noise_sd**2) ** 0.5 < upper


def check_district_rates(raw_error, shrunken_error, **_):
    assert shrunken_error < raw_error


def check_detected_mergers(total, true_total, rows, **_):
    lower, upper = total.interval(0.99)
    assert 10 * len(rows) < lower < true_total < upper


def check_update_in_batches(posteriors, truths, **_):
    first, last = (trace["posterior"]["rate"] for trace in posteriors.values())
    assert is_covered(last, truths["rate"]) and last.std() < first.std()


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_example(script, tmp_path, monkeypatch):
    monkeypatch.setattr(
        sys, "argv", [str(script), "--quick", "--output", str(tmp_path)]
    )
    variables = runpy.run_path(str(script), run_name="__main__")
    assert (tmp_path / f"{script.stem}.png").stat().st_size > 5000
    if "idata" in variables:
        assert variables["idata"].sample_stats["diverging"].mean() < 0.01
        assert az.rhat(variables["idata"], var_names="ell")["ell"] < 1.05
    globals()[f"check_{script.stem}"](**variables)
