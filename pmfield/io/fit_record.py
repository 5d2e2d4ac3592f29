"""The saved form of a `Fit`, in format 2 and later.

The arrays describe the models and their posterior, and are independent of the solver.
"""

import numpy as np

from pmfield.core.atoms import Atoms
from pmfield.core.density import Density
from pmfield.core.draws import Draws
from pmfield.core.grid import Grid
from pmfield.core.quantizer import Quantizer
from pmfield.data.support import Support
from pmfield.io.data_records import TIE_MODEL, decode_observations, encode_observations
from pmfield.io.latent_record import decode_latent_rows, encode_latent_rows
from pmfield.io.posterior_record import decode_posterior, encode_posterior
from pmfield.io.schema import Schema
from pmfield.io.storage import Record
from pmfield.univariate.catalogue import Settings
from pmfield.univariate.contents import Contents, Digest
from pmfield.univariate.null_model import NullPosterior
from pmfield.univariate.posterior import FieldPosterior
from pmfield.univariate.tails import TailModels

CURVE = Schema(Density, "knots", "logs", "tails")
ATOMS = Schema(Atoms, "values", "masses")
_DRAWS = Schema(Draws, "logs", "ell", "interpolate")
_QUANTIZER = Schema(
    Quantizer,
    "values",
    "lower",
    "upper",
    "step",
    "origin",
    "minimum",
    "maximum",
    "tolerance",
    "wrap_point",
)
_TAIL_MODELS = Schema(TailModels, "tilts", "weights", "pareto_indices", "direction")
_DIGEST = Schema(Digest, "log_evidence", "resolution")
_SETTINGS = Schema(
    Settings, "order", "ell", "warp", "resolution", "has_reference", "ties", "finest"
)


def encode_contents(contents: Contents) -> Record:
    posterior = contents.posterior
    record: Record = {
        "summary": {
            "size": contents.size,
            "step": contents.step,
            "name": contents.name,
            "notes": "\n".join(contents.notes),
            "is_extrapolated": contents.is_extrapolated,
            "has_full_sample": contents.has_full_sample,
        },
        "curve": CURVE.encode(contents.curve),
        "atoms": ATOMS.encode(contents.curve.atoms),
        "recording": TIE_MODEL.encode(contents.tie_model),
        "observations": encode_observations(contents.observations),
        "settings": _SETTINGS.encode(contents.settings),
        "grid": _encode_grid(posterior.grid),
        **encode_quantizer(contents.quantizer),
    }
    if contents.latent:
        record["latent"] = encode_latent_rows(contents.latent)
    if isinstance(posterior, NullPosterior):
        record["null"] = encode_posterior(posterior.conditional, save_terms=True)
        record["null"]["value"], posterior = posterior.null, posterior.plain
    if digest := contents.digest:
        record["digest"] = _DIGEST.encode(digest) | {
            "names": "\n".join(digest.weights),
            "weights": list(digest.weights.values()),
        }
    if isinstance(posterior, Draws):
        atoms = ATOMS.encode(posterior.atoms)
        return record | {"draws": _DRAWS.encode(posterior) | {"atoms": atoms}}
    record["endings"] = {
        f"tail_{index}": _TAIL_MODELS.encode(tail)
        for index, tail in enumerate(contents.tail_models)
    }
    return record | encode_posterior(posterior, save_terms=bool(contents.latent))


def decode_contents(record: Record) -> Contents:
    grid, summary = _decode_grid(record["grid"]), record["summary"]
    observations = decode_observations(record["observations"])
    settings = _SETTINGS.decode(record["settings"], warp=None)
    posterior: FieldPosterior | Draws
    if "draws" in record:
        atoms = ATOMS.decode(record["draws"]["atoms"])
        posterior = _DRAWS.decode(record["draws"], grid=grid, atoms=atoms)
    else:
        posterior = decode_posterior(record, grid, observations, settings)
        if null := record.get("null"):
            conditional = decode_posterior(null, grid, observations, settings)
            posterior = NullPosterior.combine(posterior, conditional, null["value"])
    atoms, tails = ATOMS.decode(record["atoms"]), record.get("endings", {})
    return Contents(
        curve=CURVE.decode(record["curve"], periodic=grid.periodic, atoms=atoms),
        posterior=posterior,
        observations=observations,
        settings=settings,
        size=summary["size"],
        step=summary["step"],
        notes=tuple(summary["notes"].splitlines()),
        tie_model=TIE_MODEL.decode(record["recording"]),
        name=summary["name"],
        is_extrapolated=summary.get("is_extrapolated", False),
        tail_models=tuple(_decode_tail_models(tails[key]) for key in sorted(tails)),
        quantizer=decode_quantizer(record),
        digest=_decode_digest(record["digest"]) if "digest" in record else None,
        has_full_sample=summary.get("has_full_sample", True),
        latent=decode_latent_rows(record["latent"]) if "latent" in record else None,
    )


def encode_quantizer(quantizer: Quantizer | None) -> Record:
    return {} if quantizer is None else {"quantizer": _QUANTIZER.encode(quantizer)}


def decode_quantizer(record: Record) -> Quantizer | None:
    """Formats 1 to 3 have no quantizer, so their answers describe the curve."""
    return _QUANTIZER.decode(record["quantizer"]) if "quantizer" in record else None


def _decode_digest(record: Record) -> Digest:
    pairs = zip(record["names"].splitlines(), record["weights"].tolist(), strict=True)
    return _DIGEST.decode(record, weights=dict(pairs))


def _decode_tail_models(record: Record) -> TailModels:
    """Format 3 applied every model to the draws as a fixed tilt."""
    no_indices = np.zeros(record["weights"].size)
    return _TAIL_MODELS.decode(record, pareto_indices=no_indices, direction=1.0)


def _encode_grid(grid: Grid) -> Record:
    record = {"lower": grid.lower, "upper": grid.upper, "cells": grid.cells}
    record |= {"periodic": grid.periodic}
    return record if grid.is_uniform else record | {"centers": grid.centers}


def _decode_grid(record: Record) -> Grid:
    lower, upper, periodic = record["lower"], record["upper"], record["periodic"]
    if "centers" in record:
        return Grid.through(record["centers"], Support(lower, upper, periodic))
    return Grid(lower, upper, record["cells"], periodic)
