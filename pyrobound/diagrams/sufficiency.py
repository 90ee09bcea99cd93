"""Whether the measured part of a Pyro model predicts its own interventions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
import pyro
import torch
from pyro import poutine

from pyrobound.discovery.choice import choose_test
from pyrobound.graphs.factors import factorise
from pyrobound.graphs.mixed import unused_name
from pyrobound.isolation import isolated
from pyrobound.model import read
from pyrobound.model.names import unknown

# The probability of calling a sufficient model insufficient.
FALSE_ALARMS = 1e-3
# A model with a plate of its own is run until it has given the rows, but no more often than this.
MOST_RUNS = 2000


@dataclass(frozen=True)
class Sufficiency:
    """True unless a simulated experiment falsified the model of the measured variables. `faults` says which did."""

    causal: bool  # whether no two measured variables share a hidden cause, which is proof enough
    faults: tuple[str, ...]

    def __bool__(self) -> bool:
        return not self.faults


def interventionally_sufficient(
    model: Callable[..., Any],
    observed: Iterable[str],
    *,
    model_kwargs: Mapping[str, Any] | None = None,
    rows: int = 10_000,
    seed: int = 0,
) -> Sufficiency:
    """Whether a model of the `observed` sites alone, with no hidden common cause, gives the same interventions.

    That is so if each variable's distribution given those before it stays the same when they are randomised. The model
    is simulated as it is written, numbers included, so a difference too small for `rows` rows goes unseen.

    >>> import pyro.distributions as dist
    >>> def model():
    ...     first, second = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in ("u", "v"))
    ...     x = pyro.sample("x", dist.Normal(first, 1.0))
    ...     pyro.sample("y", dist.Normal(x + first + second, 1.0))
    >>> interventionally_sufficient(model, ["x", "y"], rows=2000).faults
    ('the distribution of y given x changes when x is randomised',)
    """
    names = [observed] if isinstance(observed, str) else list(dict.fromkeys(observed))
    if not callable(model):
        raise TypeError(
            "Interventional sufficiency depends on parameter values, so it needs a Pyro model. For a graph, use "
            "causally_sufficient()."
        )
    if not (names and isinstance(rows, int) and rows >= 100):
        raise ValueError(f"Name one or more observed sites, and ask for 100 or more rows; got {names} and {rows!r}.")
    with isolated(), pyro.get_param_store().scope(pyro.get_param_store().get_state()):
        torch.manual_seed(seed)
        simulator = _Simulator(model, model_kwargs or {}, names, rows)
        natural = simulator.draw({})
        graph = read(model, natural.head(simulator.size), model_kwargs=model_kwargs, confounded=[]).graph.project()
        experiments = [
            (factor, moved)
            for factor in factorise(graph, graph.observed, names)
            for moved in dict.fromkeys([*zip(sorted(factor.members)), tuple(sorted(factor.members))])
            if moved
        ]
        faults, regime = [], unused_name("randomised", names)
        for factor, moved in experiments:
            # Values from another draw keep each variable within what the rows show.
            lots = simulator.draw({})
            both = pd.concat(
                [natural.assign(**{regime: 0}), simulator.draw(dict(lots[list(moved)])).assign(**{regime: 1})]
            )
            both = both[[regime, factor.variable, *factor.given]].loc[:, lambda frame: frame.nunique() > 1]
            given = sorted(factor.given.intersection(both))
            if factor.variable in both and _changes(
                both, regime, factor.variable, given, FALSE_ALARMS / len(experiments)
            ):
                faults.append(
                    f"the distribution of {factor.variable} given {', '.join(sorted(factor.given))} changes when "
                    f"{' and '.join(moved)} {'are' if moved[1:] else 'is'} randomised"
                )
    return Sufficiency(not graph.causes, tuple(faults))


def _changes(both: pd.DataFrame, regime: str, name: str, given: list[str], level: float) -> bool:
    """A changed slope raises some rows and lowers others, which cancels. So each half of each input is tested too."""
    halves = [(both[each] > both[each].median()) == side for each in given for side in (False, True)]
    parts = [part for rows in halves if (part := both[rows]).nunique().min() > 1]
    whole, *rest = (choose_test(each).pvalue(regime, name, given) * (1 + len(parts)) for each in (both, *parts))
    return not whole > level or any(each <= level for each in rest)


class _Simulator:
    """Draws rows from a model with a plate or without, under one draw of its global sites."""

    def __init__(self, model: Callable[..., Any], kwargs: Mapping[str, Any], names: list[str], rows: int) -> None:
        first = poutine.trace(model).get_trace(**kwargs)
        sites: dict[str, Any] = {name: site for name, site in first.nodes.items() if site["type"] == "sample"}
        for name in names:
            if name not in sites:
                raise unknown("observed", name, "a site of the model", sites)
            if sites[name]["is_observed"] and not sites[name]["infer"].get("_deterministic"):
                raise ValueError(f"The site {name!r} has obs=, so it cannot be simulated. Pass None for its data.")
        shapes = {tuple(sites[name]["value"].shape) for name in names}
        if len(shapes) > 1 or len(shape := shapes.pop()) > 1:
            raise ValueError(
                "Each observed site must be one number for each row. Give a vector's parts their own sites."
            )
        self.size = shape[0] if shape else rows
        if rows > self.size * MOST_RUNS:
            raise ValueError(f"The model gives {self.size} rows at a time, too few to make {rows}. Enlarge its plate.")
        shared = {name: site["value"] for name, site in sites.items() if shape and not site["cond_indep_stack"]}
        self._model = poutine.condition(model, shared) if shape else pyro.plate("rows", rows)(model)
        self._kwargs, self._names, self._rows = kwargs, names, rows
        self._types = {name: sites[name]["value"].dtype for name in names}

    def draw(self, settings: Mapping[str, pd.Series]) -> pd.DataFrame:
        runs = []
        for start in range(0, self._rows, self.size):
            fixed: dict[str, Any] = {
                name: torch.tensor(values.to_numpy()[start : start + self.size], dtype=self._types[name])
                for name, values in settings.items()
            }
            trace = poutine.trace(poutine.do(self._model, data=fixed)).get_trace(**self._kwargs)
            values: dict[str, Any] = {name: trace.nodes[name]["value"] for name in self._names} | fixed
            runs.append(pd.DataFrame({name: value.detach().numpy() for name, value in values.items()}))
        return pd.concat(runs, ignore_index=True)
