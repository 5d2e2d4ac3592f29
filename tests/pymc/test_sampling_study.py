import numpy as np
import pandas as pd
import pytest
from dense_reference import compile_function, compute_prior_logp

import pmfield as pmf
from comparisons.__main__ import main
from comparisons.sampling.models import MODELS


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", ["centred", "non-centred"])
def test_the_hand_written_models_have_the_same_posterior(name, order):
    rng, grid = np.random.default_rng(0), pmf.Grid(0, 1, 8)
    x = rng.random(20)
    model = MODELS[name](x, grid, order)
    outputs = [model.logp(), *model.replace_rvs_by_values([model["phi"]])]
    compiled, offsets = compile_function(model.value_vars, outputs), []
    for _ in range(3):
        point = {k: rng.normal(size=v.shape) for k, v in model.initial_point().items()}
        logp, phi = compiled(**point | {"ell_phi_log__": -1.0})
        offsets.append(
            logp
            - compute_prior_logp(phi, grid, np.exp(-1), order)
            + grid.counts(x) @ phi
        )
    assert np.ptp(offsets) < 1e-8


def test_the_quick_study_passes(tmp_path):
    assert (
        main(["sampling", "--quick", "--workers", "1", "--output", str(tmp_path)]) == 0
    )
    runs = pd.read_csv(tmp_path / "sampling-quick" / "runs.csv")
    assert runs.model.tolist() == ["pmfield", "centred", "non-centred", "HSGP"]
