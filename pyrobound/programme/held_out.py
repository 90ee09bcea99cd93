"""The held-out predictions and the weights behind fitted strata. Nothing is fitted here."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pyrobound.data import Data, Floats, Ints
from pyrobound.data.nuisances import Nuisances, Prediction, Weighting, level_name
from pyrobound.fitting.held_out import probabilities
from pyrobound.nuisance.means import ConditionalMean
from pyrobound.programme.fitted_strata import FittedStrata
from pyrobound.programme.folds import Fold

# A fold gives the rows that it does not score a weight far below this.
SCORED = 1e-6


def of_strata(fitted: FittedStrata, folds: Sequence[Fold]) -> tuple[Nuisances, ...]:
    reduction, signals, weights = fitted.reduction, fitted.signals, functools.partial(_weights, fitted, folds)
    means = filter(None, [signals.uptake, *signals._means])
    names = dict.fromkeys(filter(None, [reduction.treatment, *reduction.responses]))
    coded = {name: [reduction.limited or name] for name in set(fitted.coded.columns) - set(fitted.data.columns)}
    coded[fitted.name] = [*reduction.instruments.moving]
    return weights, *(functools.partial(_signal, name, mean, coded) for name, mean in zip(names, means, strict=True))


def _weights(strata: FittedStrata, folds: Sequence[Fold]) -> Iterator[Prediction | Weighting]:
    """An arm is a level of the instruments, and under a limit on hidden confounding one of the limited variable too."""
    data, reduction, shares, (_, *lacking) = strata.data, strata.reduction, strata._held_out[1], strata._weighting
    moving, level = reduction.instruments.moving, folds[0].level
    had = {_name(data, moving, level == at, at): level == at for at in _in_order(data, moving, level)}
    fitted = {name: shares[:, level[rows.argmax()]] for name, rows in had.items()}
    if len(had) > 1:
        yield from probabilities(data, reduction.instruments.controls, had, fitted, len(had))
    if reduction.limited:
        limited, (arm, chances) = [reduction.limited], strata._arms()
        cells = {
            ", ".join(filter(None, [name, _name(data, limited, arm == at, at)])): (name, at)
            for name in had
            for at in _in_order(data, limited, arm)
        }
        fitted = {key: fitted[name] * chances[:, level[had[name].argmax()], at] for key, (name, at) in cells.items()}
        had = {key: had[name] & (arm == at) for key, (name, at) in cells.items()}
    if len(had) > 1:
        weight = sum(map(_to_strata, folds)) / len(folds) / data.weight
        weight *= weight > SCORED  # where each half has its own levels, the other's rows are not among these
        yield Weighting(
            data=data,
            name=", ".join(filter(None, [*moving, reduction.limited])),
            covariates=reduction.instruments.controls,
            arms={name: weight * rows for name, rows in had.items()},
            target=np.ones(len(data)),
            propensities=fitted,
            lacking=np.any(lacking, axis=(0, 2)),
        )


def _to_strata(fold: Fold) -> Floats:
    """The scored weights, scaled so that each group stands for its whole stratum."""
    group, stratum = (np.bincount(each, fold.scored)[each] for each in (fold.group, fold.stratum))
    return np.divide(fold.scored * stratum, group, out=np.zeros(len(group)), where=group > 0)


def _in_order(data: Data, names: Sequence[str], level: Ints) -> list[int]:
    found, first = np.unique(level, return_index=True)
    return found[np.lexsort([found, *(data.values[name][first] for name in reversed(names))])].tolist()


def _name(data: Data, names: Sequence[str], rows: Floats, place: int) -> str:
    """Of a level, which may be several values merged."""
    ends = {name: (data.values[name][rows].min(), data.values[name][rows].max()) for name in names}
    if all(low == high for low, high in ends.values()):
        return ", ".join(level_name(data.columns[name], low) for name, (low, _) in ends.items())
    if len(names) == 1 and not data.columns[names[0]].labelled:
        return "{} from {:.4g} to {:.4g}".format(names[0], *ends[names[0]])
    return f"group {place + 1} of {', '.join(names)}"


def _signal(name: str, mean: ConditionalMean, coded: Mapping[str, Sequence[str]]) -> Iterator[Prediction]:
    """Back in the column's own terms, from those of `Signals`. `coded` has what each added column stands for."""
    data, column, observed, predicted = mean.data, mean.data.columns[name], mean.target, mean.held_out()
    if len(column.levels) == 2 or not column.ordered:
        place = 1 if len(column.levels) == 2 else int(column.rank.argmin())
        if column.rank[place] == 0:
            observed, predicted = 1 - observed, 1 - predicted
        title = f"P({level_name(column, column.points[place])})"
    else:
        title, observed, predicted = f"E[{name}]", data.values[name], column.centre + 2 * column.spread * predicted
    inputs = [at for each in mean.inputs for at in coded.get(each, [each])]
    yield Prediction(data=data, name=title, inputs=inputs, observed=observed, predicted=predicted)
