"""From checked observations to the contents of a fit."""

from functools import partial

import numpy as np

from pmfield.core.atoms import Atoms
from pmfield.core.density import create_density
from pmfield.core.draws import Draws
from pmfield.core.grid import Grid
from pmfield.data.latent_rows import LatentRows
from pmfield.data.observations import Observations, TieModel
from pmfield.data.support import Support
from pmfield.data.time_encoding import NUMERIC_ENCODING, TimeEncoding
from pmfield.univariate.catalogue import Settings
from pmfield.univariate.contents import Contents
from pmfield.univariate.families.reference import LogReference
from pmfield.univariate.inference import infer_posterior
from pmfield.univariate.latent import describe_latent_fit
from pmfield.univariate.null_model import NullPosterior
from pmfield.univariate.point_masses import estimate_atoms, infer_with_atoms
from pmfield.univariate.quantization import build_quantizer
from pmfield.univariate.tails import fit_tail_models
from pmfield.univariate.tie_notes import describe_ties
from pmfield.univariate.weighting import DesignEffects


def build_contents(
    observations: Observations,
    tie_model: TieModel,
    support: Support,
    settings: Settings,
    log_reference: LogReference | None = None,
    time_encoding: TimeEncoding = NUMERIC_ENCODING,
    design_effects: DesignEffects | None = None,
    latent: LatentRows | None = None,
) -> Contents:
    size = round(observations.size + tie_model.total_atom_count, 7)
    if tie_model.values.size == 1 and observations.all_exact and size > 1:
        value = float(tie_model.values[0])
        notes: tuple[str, ...] = (
            f"All the values equal {time_encoding.format_value(value, digits=6)}.",
        )
        return _build_constant(value, observations, support, settings)._replace(
            notes=notes
        )
    quantizer = build_quantizer(observations, tie_model, support)
    if tie_model.design_effect > 1:
        size /= tie_model.design_effect
        observations = observations.scale_counts(1 / tie_model.design_effect)
        if latent:
            latent = latent._replace(counts=latent.counts / tie_model.design_effect)
        tie_model = tie_model._replace(
            weighted_counts=tie_model.weighted_counts / tie_model.design_effect,
            atom_counts=tie_model.atom_counts / tie_model.design_effect,
        )
    infer = partial(
        infer_posterior,
        support=support,
        settings=settings,
        log_reference=log_reference,
        design_effects=design_effects,
        latent=latent,
    )
    posterior, observations, tie_model = infer_with_atoms(
        observations, tie_model, infer
    )
    mean_tilt, tail_models = fit_tail_models(posterior, observations, tie_model)
    smooth = posterior.build_tilted_curve(mean_tilt)
    curve = create_density(smooth, support.periodic)
    atoms = estimate_atoms(curve, tie_model, size if observations.is_complete else None)
    notes = describe_ties(tie_model, atoms, time_encoding)
    if isinstance(posterior, NullPosterior):
        atoms = posterior.atoms
    if atoms.values.size:
        curve = create_density(smooth, support.periodic, atoms)
    if latent:
        notes += describe_latent_fit(latent, curve)
    return Contents(
        curve,
        posterior,
        observations,
        settings,
        float(size),
        tie_model.step,
        notes,
        tie_model,
        tail_models=tail_models,
        quantizer=quantizer,
        latent=latent,
    )


def _build_constant(
    value: float, observations: Observations, support: Support, settings: Settings
) -> Contents:
    """Return one atom that holds all the mass. The curve beside it has area 0."""
    box = np.clip(value + np.array([-1, 1]) * (abs(value) or 1.0), *support[:2])
    grid = Grid.through(np.linspace(box[0], box[1], 4)[1:3], support)
    atoms = Atoms(np.array([value]), np.ones((2, 1)))
    draws = Draws(grid, np.zeros((2, 2)), np.full(2, np.nan), atoms=atoms)
    return Contents(draws[0], draws, observations, settings, observations.size)
