"""The probability of detection, from simulated injections."""

from dataclasses import replace

from pmfield.data.likelihood_rows import build_observations
from pmfield.data.selection import Selection, fit_weight_trend
from pmfield.data.support import Support
from pmfield.data.table import read_table
from pmfield.univariate.assembly import build_contents
from pmfield.univariate.catalogue import Settings
from pmfield.univariate.weighting import estimate_design_effects


def read_selection(selection: object, support: Support) -> Selection | None:
    """Return a `Selection` that has a probability, given what `selection=` takes.

    That of injections is their weighted density. Under a histogram, a population could
    gain from every bin that is low by chance.
    """
    if selection is None:
        return None
    if not isinstance(selection, Selection):
        return Selection(selection)  # type: ignore[arg-type]
    if selection.injections is None:
        return selection
    values, weights, _ = selection.injections
    is_inside = support.lower <= values[0] and values[-1] <= support.upper
    # Without their trend the weights are nearly equal, and every injection counts.
    trend = fit_weight_trend(selection.injections)
    weights = weights / trend(values)
    table = read_table([values], support[:2] if is_inside else None, weights=weights)
    curve = build_contents(
        *build_observations(table, "duplicates"),
        table.responses[0].support,
        Settings(),
        design_effects=estimate_design_effects(table),
    ).curve
    total = weights.sum()
    return replace(selection, probability=lambda x: total * trend(x) * curve.pdf(x))
