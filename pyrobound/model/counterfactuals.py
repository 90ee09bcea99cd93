"""A query's value in the user's own Pyro model, at one draw of its posterior.

The units are the data's rows. Their covariates stay as recorded, and what the treatment can reach is drawn from the
model, causes first. `poutine.do` alone would not do that in `model(X, t, y)`, where the outcome has `obs=` and is
computed from the tensor `t`, not from its site. So each column that is set or drawn is fed back as an argument.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrobound.graphs.mixed import Graph
from pyrobound.model.errors import ModelFailed
from pyrobound.model.names import listed
from pyrobound.model.simulation import Batch, Columns, Simulator
from pyrobound.query import Query, Var
from pyrobound.query.expressions import evaluate, variables

# A subsampled model takes one run for each minibatch. Beyond this many, each set of units is a sample of the rows.
MOST_BATCHES = 16


class ColumnRoles:
    """Which columns a query needs drawn from the model, and which `covariates` keep the rows' own values."""

    def __init__(self, simulator: Simulator, query: Query) -> None:
        self.graph = graph = simulator.graph
        asked = query.variables(nested=True)
        treatments = {name for each in asked for name, _ in each.settings}
        outcomes = {each.name for each in asked if each.settings}
        outcomes = outcomes or {each.name for mean in query.means() for each in variables(mean.expression)}
        reached = {child for name in treatments for child in graph.descendants(name) - {name}}
        # Where the model confounds the treatment, who takes it says something of the outcome's noise.
        # A cause that rows share, such as a group's effect, is given by the fit and leaves nothing to learn.
        unknown = _causes(graph, outcomes) - {name for name in simulator.latent if simulator.is_shared(name)}
        confounded = {name for name in treatments if _causes(graph, [name]) & unknown}
        unrecorded = set(graph.observed) - simulator.own.keys()
        self.described, self.asked = simulator.described, {each.name for each in asked}
        self.relevant = graph.ancestors(*self.asked)
        self.drawn = self._downstream({*reached, *outcomes, *confounded, *unrecorded})
        self.treatments = treatments

    def _downstream(self, names: Collection[str]) -> set[str]:
        return set(self.graph.descendants(*names) & self.described)

    @property
    def covariates(self) -> set[str]:
        return set(self.graph.observed) - self.drawn

    def informed(self) -> set[Any]:
        """The hidden causes of what is drawn that also cause a covariate, which therefore says something of them."""
        return _causes(self.graph, self.covariates) & _causes(self.graph, self.drawn & self.relevant)

    def redraw(self, fitted: Collection[str]) -> set[str]:
        """Draw the covariates too whose hidden causes, other than the `fitted` ones, must come from their priors."""
        before = set(self.drawn)
        while unknown := self.informed() - set(fitted):
            self.drawn |= self._downstream([at for at in self.covariates if _causes(self.graph, [at]) & unknown])
        return self.drawn - before


def _causes(graph: Graph, names: Collection[str]) -> set[Any]:
    """The hidden nodes that reach these through hidden nodes alone, and the joint sites that they belong to."""
    found: set[Any] = {pair for pair in graph.bidirected if set(pair) & set(names)}
    waiting = list(names)
    while waiting:
        fresh = _parents(graph, [waiting.pop()]).intersection(graph.hidden) - found
        found |= fresh
        waiting += fresh
    return found


class Counterfactuals:
    """`rows` gives the simulator's row for each unit. The units have equal `weights` if there are none.

    `redrawn` holds the covariates that could not be the rows' own.
    """

    def __init__(self, simulator: Simulator, query: Query, rows: np.ndarray, weights: np.ndarray | None) -> None:
        self.simulator, self.query, self.roles = simulator, query, ColumnRoles(simulator, query)
        self.rows, self.weights = torch.tensor(rows), None if weights is None else torch.tensor(weights)
        self.order = self.rows[torch.randperm(len(rows))]
        self.redrawn: set[str] = set()
        self._units: dict[Any, tuple[Tensor, Columns]] = {}
        latent = simulator.latent
        self.shared = {name: each.value for name, each in latent.items() if simulator.is_shared(name)}
        informed = self.roles.informed().intersection(latent) - self.shared.keys()
        self.dims = {name: dim for name in informed if (dim := simulator.row_dim(latent[name])) is not None}
        # In nested plates the rows lie along several dimensions, so their draws can only be taken whole.
        self.nested = {name: latent[name].value for name in informed - self.dims.keys() if simulator.in_place}

    def sites(self, rows: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """A value of each site that a fit to so many rows must give, and of each whose draws by row are wanted."""
        values = {name: self.simulator.latent[name].value for name in self.dims}
        return self.shared, self.nested | {
            name: values[name].index_select(dim, torch.zeros(rows, dtype=torch.long)) for name, dim in self.dims.items()
        }

    def use(self, fitted: Collection[str]) -> None:
        """Say which sites the fit gives."""
        fixed = {name for name, each in self.simulator.survey.statements.items() if each.deterministic}
        params = {site.name for site in self.simulator.program.run.sites if site.kind == "param"}
        self.redrawn = self.roles.redraw({*fitted, *fixed, *params}) - self.roles.treatments

    def value(self, draw: Mapping[str, Tensor], seed: int, turn: int) -> float:
        """The query at one draw. Each `turn` has its own set of units, whose noise is the same in every world."""
        batches, count = self._batches(draw, seed, turn)
        worlds: dict[str, list[Columns]] = {}

        def value_of(outcome: Var) -> Tensor:
            if outcome.shown_settings not in worlds:
                worlds[outcome.shown_settings] = [{} for _ in batches]
            size, parts = self.simulator.batch_size, []
            levels = {
                name: torch.as_tensor(evaluate(at, value_of), dtype=torch.float64) for name, at in outcome.settings
            }
            for place, (known, (batch, rows)) in enumerate(zip(worlds[outcome.shown_settings], batches, strict=True)):
                known |= {name: at.expand(size * len(batches)).split(size)[place] for name, at in levels.items()}
                changed = replace(batch, replaced={*levels, *self.roles.drawn})
                parts.append(self._column(outcome.name, changed, rows, known))
            return torch.cat(parts)

        def mean(expression: Any) -> Tensor:
            values = evaluate(expression, value_of)[:count].double()
            return values.mean() if self.weights is None else values @ self.weights

        return float(self.query.value(mean, lambda expression: evaluate(expression, value_of)[:count].double()))

    def _batches(self, draw: Mapping[str, Tensor], seed: int, turn: int) -> tuple[list[tuple[Batch, Tensor]], int]:
        """Each run's units with their rows of the frame, and how many units there are before any repeats."""
        simulator, size, rows = self.simulator, self.simulator.batch_size, self.rows
        runs = min(math.ceil(len(rows) / size), MOST_BATCHES)
        if size != len(rows):
            rows = self.order[(torch.arange(runs * size) + turn * runs * size) % len(rows)]
        shared, batches = {name: draw[name] for name in (*self.shared, *self.nested) if name in draw}, []
        for place, part in enumerate(rows.split(size)):
            noise = seed, turn, place
            if noise not in self._units:
                # Every draw is evaluated on the first turn's units, and one draw on each other turn's.
                self._units = {key: at for key, at in self._units.items() if key[1] in (0, turn)}
                own = {name: column[part] for name, column in simulator.own.items()}
                self._units[noise] = simulator.slots(noise, shared), own
            (slots, own), held = self._units[noise], dict(shared)
            for name in self.dims.keys() & draw.keys():
                # A site outside the subsampled plate has all the rows, of which the model then picks the slots.
                count = simulator.latent[name].value.shape[self.dims[name]]
                places = part if count == size else part.new_zeros(count).index_put((slots,), part)
                held[name] = draw[name].index_select(self.dims[name], places)
            batches.append((Batch(noise, slots, own, held), part))
        return batches, max(size, min(len(rows), len(self.rows)))

    def _column(self, name: str, batch: Batch, rows: Tensor, known: Columns) -> Tensor:
        """A column in the world whose columns so far are `known`, to which it and its ancestors are added."""
        if name in known:
            return known[name]
        simulator = self.simulator
        for parent in simulator.parents[name] if self._is_drawn(name) else ():
            self._column(parent, batch, rows, known)
        gaps = simulator.gaps[name][rows] if name in simulator.gaps else torch.tensor(False)
        if not self._is_drawn(name):
            if name in self.roles.asked and gaps.any():
                raise self._missing([name])
            own = batch.own[name]
            return known.setdefault(name, own.masked_fill(gaps, torch.nan) if name in simulator.gaps else own)
        try:
            drawn = simulator.draw(name, batch, known)
        except (RuntimeError, IndexError, ModelFailed) as error:
            if unknown := _incomplete(known):
                raise self._missing(unknown) from error
            raise
        if np.isnan(drawn.numpy()).any():
            if unknown := _incomplete(known):
                raise self._missing(unknown)
            raise ValueError(f"The model draws NaN for {name!r} at some of the posterior's draws. Check the fit.")
        return known.setdefault(name, drawn if name in self.roles.drawn else torch.where(gaps, drawn, batch.own[name]))

    def _is_drawn(self, name: str) -> bool:
        """A covariate's gaps are filled by its site, where it has one."""
        return name in self.roles.drawn or (name in self.simulator.gaps and name in self.simulator.described)

    @staticmethod
    def _missing(columns: Collection[str]) -> ValueError:
        return ValueError(
            f"audit needs each row's {listed(columns)}, and some are missing. Drop or fill those rows as for the fit, "
            "or give the column a site in the model."
        )


def _incomplete(columns: Columns) -> list[str]:
    return [name for name, values in columns.items() if values.isnan().any()]


def _parents(graph: Graph, nodes: Collection[str]) -> set[str]:
    """Hidden ones too."""
    return {tail for tail, head in graph.edges if head in nodes}
