"""Summarise a tie model in the notes of a result."""

import math
from collections.abc import Sequence

import numpy as np

from pmfield.core.atoms import Atoms
from pmfield.data.observations import TieModel
from pmfield.data.time_encoding import NUMERIC_ENCODING, TimeEncoding
from pmfield.kernels.compile import Array

_MAX_LISTED_POINT_MASSES, _LISTED_FAVOURITES = 3, 2
# Heaps and atoms with less mass than this are left out, unless there is only one.
_MIN_LISTED_MASS = 0.01
_MIN_FAVOURITE_MASS = 0.05  # Of all the favourite values together.
_STRONG_FAVOURITE_MASS = 0.75  # With less, the commonest values hardly stand out.
_MAX_SITES = 1e5  # A step that is finer, across the data, is only the number format.


def describe_ties(
    tie_model: TieModel, atoms: Atoms, time_encoding: TimeEncoding = NUMERIC_ENCODING
) -> tuple[str, ...]:
    """Return at most a sentence each on rounding, point masses, favourites and size."""
    if not (tie_model.values.size or tie_model.step or tie_model.design_effect > 1):
        return ()
    notes = [
        _describe_rounding(tie_model, time_encoding.difference_encoding),
        *_describe_atoms(tie_model, atoms, time_encoding),
    ]
    if tie_model.design_effect > 1.05:
        percentage = _format_percentage(1 / tie_model.design_effect)
        notes.append(
            f"The values are not independent, so they count for {percentage} as many."
        )
    return tuple(filter(None, notes))


def _describe_rounding(tie_model: TieModel, encoding: TimeEncoding) -> str:
    has_step = tie_model.step or tie_model.finest_lattice[0]
    if not (has_step or tie_model.cells.size or tie_model.heaps.size):
        return ""
    steps, _, fractions = tie_model.heaps
    is_coarser = steps > 1.5 * tie_model.finest_lattice[0]
    step = tie_model.finest_lattice[0] or (0.0 if is_coarser.any() else tie_model.step)
    span = tie_model.values[-1] - tie_model.values[0] if tie_model.values.size else 0.0
    continuous_mass = 1 - tie_model.atom_probabilities.sum()

    clauses = []
    if step and span < _MAX_SITES * step:
        clauses.append(f"are rounded to a step of {_format_step(step, encoding)}")
    elif tie_model.cells.size and continuous_mass > 0.5:
        clauses.append("are rounded, in uneven steps")
    is_listed = is_coarser & (fractions * continuous_mass >= _MIN_LISTED_MASS)
    if not is_listed.any():
        return f"The values {clauses[0]}." if clauses else ""
    heap_steps = _join([_format_step(s, encoding) for s in np.sort(steps[is_listed])])
    percentage = _format_percentage(fractions[is_listed].sum() * continuous_mass)
    heaps = f"form heaps at steps of {heap_steps}"
    if is_listed.sum() == 1 and fractions[is_listed].sum() > 0.9:
        return f"Nearly all the values are rounded to a step of {heap_steps}."
    if clauses:
        return f"The values {clauses[0]}, and {percentage} {heaps}."
    return f"{percentage} of the values {heaps}."


def _describe_atoms(
    tie_model: TieModel, atoms: Atoms, encoding: TimeEncoding
) -> list[str]:
    (index,) = (tie_model.atom_probabilities > 0).nonzero()
    if not index.size:
        return []
    values, probabilities = tie_model.values[index], tie_model.atom_probabilities[index]
    # The whole probability of each value, as a user would count it.
    counts = tie_model.weighted_counts
    masses = probabilities * counts[index] / tie_model.atom_counts[index]
    is_point_mass = tie_model.is_point_mass[index] > 0
    is_notable = (masses >= _MIN_LISTED_MASS) | (index.size == 1)
    listed = _find_largest(
        masses * is_point_mass * is_notable, _MAX_LISTED_POINT_MASSES
    )

    notes = []
    if listed:
        entries = [
            f"{_format_percentage(masses[k])} at {_format_value(values[k], encoding)}"
            for k in listed
        ]
        subject = "is a point mass" if len(listed) == 1 else "are point masses"
        notes.append(f"There {subject} of {_join(entries)}.")

    if len(listed) == index.size:
        return notes
    masses[listed] = 0
    other_mass = float(probabilities @ (masses > 0))
    if other_mass < _MIN_FAVOURITE_MASS:
        return notes
    examples = _join(
        [
            f"{_format_value(values[k], encoding)} ({_format_percentage(masses[k])})"
            for k in _find_largest(masses, _LISTED_FAVOURITES)
        ]
    )
    # Nearly all the mass is in atoms, and each value has many rows.
    if atoms.masses.sum() > 0.9 and 20 * counts.size <= counts.sum():
        note = f"The data take only {counts.size} distinct values, such as {examples}."
    elif masses.max() >= _MIN_LISTED_MASS and (
        probabilities.sum() > _STRONG_FAVOURITE_MASS or is_point_mass[masses.argmax()]
    ):
        note = (
            f"Some values are far commoner than their neighbours, such as {examples}."
        )
    else:
        percentage = _format_percentage(other_mass)
        note = f"Values repeat more than by chance, so small atoms hold {percentage}."
    return [*notes, note]


def _find_largest(masses: Array, count: int) -> list[int]:
    """Return the indices of up to `count` positive masses, largest first."""
    order = (-masses).argsort(kind="stable")[:count]
    return [k for k in order.tolist() if masses[k] > 0]


def _join(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _format_value(value: float, encoding: TimeEncoding) -> str:
    """Keep every digit of a large value, and hide the error of a float32."""
    integer_digits = len(f"{abs(value):.0f}")
    return encoding.format_value(value, digits=min(max(6, integer_digits), 15))


def _format_step(step: float, encoding: TimeEncoding) -> str:
    """Give three digits of an estimated step, and all those of an exact one."""
    if not (encoding.is_temporal or math.isclose(step, float(f"{step:.4g}"))):
        step = float(f"{step:.3g}")
    return encoding.format_value(step, digits=6)


def _format_percentage(fraction: float) -> str:
    """Give two digits, of the fraction itself or of its complement."""
    smaller = max(min(fraction, 1 - fraction) or 1, 1e-9)
    decimals = max(math.ceil(-math.log10(smaller) - 1), 0)
    return f"{100 * fraction:.{decimals}f}%"
