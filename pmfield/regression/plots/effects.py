"""Draw one panel for each effect, with the other covariates held constant."""

from collections.abc import Iterable, Mapping
from typing import Any

from matplotlib.figure import FigureBase

from pmfield.regression.contents import Contents
from pmfield.regression.grids import get_typical_row
from pmfield.regression.interface import ASPECTS, Effect
from pmfield.regression.plots.curves import CurveOptions, describe_row, draw_curves
from pmfield.regression.plots.layout import (
    choose_covariates,
    create_panels,
    enlarge_for_labels,
    needs_log_response,
)

_MAX_PAIRS = 4
_MIN_LISTED_PROBABILITY = 0.05


def plot_effects(
    contents: Contents,
    figure: FigureBase | None,
    names: Iterable[str] | None,
    at: Mapping[Any, Any],
    options: CurveOptions,
) -> FigureBase:
    items, effects = contents.covariates.items, contents.inference.effects
    indices = choose_covariates(contents, names)
    row = contents.covariates.override(get_typical_row(contents), at, "at")
    pairs = dict.fromkeys(
        term
        for (term, _), probability in sorted(effects.items(), key=lambda item: -item[1])
        if probability > 0.5 and len(term) == 2 and set(term) <= set(indices)
    )
    terms = [(k,) for k in indices] + list(pairs)[:_MAX_PAIRS]
    log = needs_log_response(contents) if options.log is None else bool(options.log)
    options = options._replace(log=(None, log))
    is_new = figure is None
    figure, axes = create_panels(figure, len(terms))
    for ax, term in zip(axes, terms, strict=True):
        # Of a pair, the covariate with fewer values sets the colours.
        index, *others = sorted(term, key=lambda k: -(len(items[k].levels) or 1e9))
        if others:
            pair_options = options._replace(quantiles=0.5)
            draw_curves(ax, contents, row, index, others[0], pair_options)
            legend: Any = ax.get_legend()  # It would cover most of a small panel.
            legend.set(loc="upper left", bbox_to_anchor=(1, 1), frame_on=False)
        else:
            draw_curves(ax, contents, row, index, None, options)
        ax.set_title(_describe_effects(contents, term), fontsize="small")
    for ax in axes[1:]:
        ax.sharey(axes[0])
    axes[0].autoscale(axis="y")
    for ax in axes:
        grid_position = ax.get_subplotspec()
        if grid_position and not grid_position.is_first_col():
            ax.set_ylabel("")
            ax.tick_params(axis="y", which="both", labelleft=False)
    if row.size > 1:
        text = describe_row(contents, row, list(range(row.size)))
        figure.suptitle(f"The others are held {text}", fontsize="small", wrap=True)
    if is_new:
        enlarge_for_labels(axes)
    return figure


def _describe_effects(contents: Contents, term: tuple[int, ...]) -> str:
    effects = contents.inference.effects
    texts = [
        f"{aspect} {probability:.0%}"
        for aspect in ASPECTS
        if (probability := effects.get(Effect(term, aspect), 0))
        > _MIN_LISTED_PROBABILITY
    ]
    prefix = "interaction: " * (len(term) == 2)
    return prefix + (", ".join(texts) or "no effect") if effects else ""
