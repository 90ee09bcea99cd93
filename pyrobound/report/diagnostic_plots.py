"""Pictures of the nuisance fits. Users' names are never read as formulas."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pyrobound.data.nuisances import Prediction, Weighting
from pyrobound.fitting.partition import bins
from pyrobound.report.plots import LABEL_WIDTH, _axes, _name, legend

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The usual limit on a standardised mean difference.
BALANCED = 0.1
# More than these would not be legible. The tables hold them all.
MOST_COVARIATES, MOST_OVERLAPS, MOST_FITS = 25, 2, 6
HISTOGRAM_BINS, CALIBRATION_BINS = 30, 10


def draw_all(
    overlaps: Sequence[Weighting | Prediction], balance: pd.DataFrame, measure: str, fits: Mapping[str, Prediction]
) -> Figure:
    from matplotlib import pyplot  # it takes longer to load than most bounds take

    shown, calibrated = overlaps[:MOST_OVERLAPS], list(itertools.islice(fits.items(), MOST_FITS))
    count, weighted = len(shown) + len(calibrated), bool(len(balance))
    rows = max(math.ceil(count / 2) if count > 3 else count, 1)
    across = math.ceil(count / rows)
    covariates = min(balance.index.get_level_values("covariate").nunique(), MOST_COVARIATES)
    size = 4.4 * (across + weighted), max(2.8 * rows, 1.5 + 0.22 * covariates)
    figure = pyplot.figure(figsize=size, layout="constrained")
    grid = figure.add_gridspec(rows, across + weighted)
    panels = (figure.add_subplot(grid[divmod(place, across)]) for place in range(count))
    for each in shown:
        draw_overlap(each, next(panels))
    for name, fit in calibrated:
        draw_calibration(name, fit, next(panels))
    if weighted:
        draw_balance(balance, measure, figure.add_subplot(grid[:, -1]))
    return figure


def draw_overlap(found: Weighting | Prediction, ax: Axes | None) -> Axes:
    ax, weight = _axes(ax, 3.5), found.data.weight
    if isinstance(found, Prediction):
        ax.hexbin(
            found.predicted,
            found.observed,
            weight,
            gridsize=HISTOGRAM_BINS,
            reduce_C_function=np.sum,
            cmap="viridis_r",
        )
        _name(ax, f"{found.variable} as predicted from the covariates", found.variable)
        return ax
    (last, propensity), edges = list(found.propensities.items())[-1], np.linspace(0, 1, HISTOGRAM_BINS + 1)
    groups = {arm: (propensity, weights > 0) for arm, weights in found.arms.items()}
    if len(groups) == 1:
        groups["the others"] = propensity, found.arms[last] == 0
    elif len(groups) > 2 or not np.allclose(sum(found.propensities.values()), 1):
        # An arm is reweighted by its own propensity, so what matters is how low that falls among all the units.
        groups, last = {arm: (each, found.target > 0) for arm, each in found.propensities.items()}, "each arm"
    for place, (arm, (values, rows)) in enumerate(groups.items()):
        shares = np.histogram(values[rows].clip(0, 1), edges, weights=weight[rows])[0] / (weight[rows].sum() or 1)
        ax.stairs(shares, edges, fill=True, alpha=0.2, color=f"C{place}")
        ax.stairs(shares, edges, color=f"C{place}", linestyle=("-", "--", ":", "-.")[place % 4], label=arm)
    ax.set_xlim(0, 1)
    _name(ax, f"held-out propensity of {last}", "share of the units")
    legend(ax)
    return ax


def draw_balance(balance: pd.DataFrame, measure: str, ax: Axes | None) -> Axes:
    worst = balance.abs().groupby("covariate").max()
    shown = worst.loc[worst.max(axis=1).nlargest(MOST_COVARIATES).index].sort_values("before")
    ax, places = _axes(ax, 1.5 + 0.22 * len(shown)), np.arange(len(shown))
    ax.hlines(places, shown["before"], shown["after"], color="0.8", zorder=0)
    ax.plot(shown["before"], places, "o", color="0.4", markerfacecolor="white", label="before", clip_on=False)
    ax.plot(shown["after"], places, "o", color="C0", label="after adjustment", clip_on=False)
    ax.axvline(BALANCED, color="black", linestyle=":", linewidth=0.8)
    ax.set_yticks(places, [textwrap.shorten(each, LABEL_WIDTH) for each in shown.index], parse_math=False)
    ax.set(xlim=(0, None), ylim=(-0.7, len(shown) - 0.3))
    part = f" (the {len(shown)} largest of {len(worst)})" * (len(shown) < len(worst))
    _name(ax, f"absolute {measure}{part}")
    legend(ax)
    return ax


def draw_calibration(name: str, fit: Prediction, ax: Axes) -> Axes:
    """The mean of what was observed, in each tenth of the predictions."""
    seen = ~np.isnan(fit.observed + fit.predicted)
    ax, weight = _axes(ax, 3.5), fit.data.weight[seen]
    group = np.unique(bins(fit.predicted[seen], weight, CALIBRATION_BINS), return_inverse=True)[1]
    predicted, observed = (
        np.bincount(group, weight * each[seen]) / np.bincount(group, weight) for each in (fit.predicted, fit.observed)
    )
    ax.axline((predicted[0],) * 2, slope=1, color="black", linestyle=":", linewidth=0.8)
    ax.plot(predicted, observed, "o", color="C0")
    _name(ax, f"held-out {name}", "observed mean")
    return ax
