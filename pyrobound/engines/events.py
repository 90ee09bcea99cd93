"""An event of a continuous outcome under a confounded treatment, or its clipped value, as an outcome of its own.

The query sees nothing else of the outcome, so the closed form of `Sensitivity` can take it as a mean. On few rows
that is narrower than the programme.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from pyrobound.assumptions import Range, restrictions_of
from pyrobound.data import quantiles
from pyrobound.engines.conditions import Restated
from pyrobound.graphs.identify import hedge
from pyrobound.nuisance.means import ConditionalMean
from pyrobound.problem import Problem
from pyrobound.query import Apply, Expression, Mean, evaluate, summands, variables
from pyrobound.query.expressions import COMPARISONS, EXTREMES, LOGIC, as_observed
from pyrobound.relaxations import using


def as_outcome(problem: Problem) -> Restated | None:
    """For an event, the outcome keeps one of its own values for it, and one for the rest."""
    mean, data = problem.encoded, problem.data
    plain = problem.plain and problem.restrictions.gammas and using(problem, "gammas") is problem
    if not (plain and isinstance(mean, Mean) and len(problem.treatments) == 1):
        return None
    parts = [(weight, part) for weight, part in summands(mean.expression)]
    events = [part for _, part in parts if isinstance(part, Expression)]
    simple = all(isinstance(each, Apply) and each.symbol in (*COMPARISONS, *LOGIC, *EXTREMES) for each in events)
    alone = all(len({repr(each) for each in variables(event)}) == 1 for event in events)
    if not (simple and alone and len({repr(as_observed(each)) for each in events}) == 1):
        return None
    (treatment,), name = problem.treatments, next(variables(events[0])).name
    graph, values = problem.graph, data.values[name]
    free = not graph.children(name) and name not in {each.name for each in variables(mean.given)}
    limited = treatment in problem.restrictions.gammas and data.discrete([treatment])
    if data.discrete([name]) or not (free and limited) or hedge(graph, treatment, [name]) is None:
        return None
    if data.incomplete or np.ptp(shown := evaluate(events[0], lambda _: values)) == 0:
        return None
    function, relaxation = (
        as_observed(events[0]),
        problem.assuming(lambda each: name not in restrictions_of([each]).ranges),
    )
    if function.symbol in EXTREMES:
        no, yes, note = 0.0, 1.0, f"The witnesses give {name} the value of {function}."
        relaxation = replace(relaxation, assumptions=(*relaxation.assumptions, Range(name, *problem.span(function))))
    else:
        no, yes = (float(quantiles(values[at], data.weight[at], np.array(0.5))) for at in (shown == 0, shown > 0))
        shown = np.where(shown > 0, yes, no)
        note = f"The witnesses give {name} two values, {yes:.4g} for {function} and {no:.4g} for the rest."

    def linear(part: Any) -> Any:
        return (next(variables(part)) - no) / (yes - no) if isinstance(part, Expression) else part

    terms = [weight * linear(part) for weight, part in parts]
    changed = data.once((name, repr(function)), lambda: data.with_column(name, shown))
    # A regression is kept by its target's values, so one that does not read the outcome is the same on both tables.
    changed.fits.update(
        {key: at for key, at in data.fits.items() if isinstance(at, ConditionalMean) and name not in at.inputs}
    )
    return Restated(replace(relaxation.on(changed, graph), encoded=Mean(sum(terms[1:], terms[0]), mean.given)), (note,))
