"""The user's model as a function from columns to draws of columns, for as many units as one run takes."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyro
import torch
from torch import Tensor

from pyrobound.model.arguments import probes
from pyrobound.model.errors import ModelFailed
from pyrobound.model.inversion import ROUNDING, Floats, NotInvertible, invert
from pyrobound.model.observations import Observation, locate
from pyrobound.model.reading import Reading
from pyrobound.model.replaying import HoldSites, Statement, Survey
from pyrobound.model.running import undisturbed

Columns = dict[str, Tensor]

# A normal site that observes a square root draws a few negative values, which stand for 0. Many would be a misfit.
MOST_BEYOND_RANGE = 0.01
# Layouts of a site that observes a subset of the rows. Enough for every world and minibatch of a draw.
MOST_LAYOUTS = 256
# The most levels of a column that are each kept in some row under an intervention.
MOST_LENT = 50
INTERVENED = (
    "audit called it at a draw of the fit, with columns set as the query asks or drawn from the model. Check that it "
    "takes those values, and that the fit is of this model."
)


@dataclass(frozen=True)
class Batch:
    """The units of one run. They take the `slots` among the model's rows, with the sites `held` and one `noise`.

    `own` holds their recorded values. The `replaced` columns are set or drawn, and not as recorded.
    """

    noise: Hashable
    slots: Tensor
    own: Columns
    held: Mapping[str, Tensor]
    replaced: Collection[str] = ()


class Simulator:
    """Calls the model with arguments of `rows` rows. `own` holds the frame's columns, as the model is given them.

    They are in the model's `order` of the frame's rows. `in_place` tells that each run takes just those rows.
    """

    def __init__(self, reading: Reading, frame: pd.DataFrame, units: int, inputs: Mapping[str, Any]) -> None:
        assert reading.program is not None
        self.program, self.graph, run = reading.program, reading.graph, reading.program.run
        kinds = {each.name: each.tensor.dtype for each in run.inputs.values()}
        ways = list(probes(frame, inputs))
        self.inputs = next((way for way in ways if all(at.tensor.dtype == kinds[at.name] for at in way)), ways[0])
        labels = {str(label): label for label in frame.columns if str(label) in self.graph.observed}
        every = [*next(probes(frame, labels)), *self.inputs]
        self.own = {name: column for each in every for name, column in _split(each.tensor, each.columns).items()}
        self.gaps = {name: torch.tensor(frame[at].isna().to_numpy()) for name, at in labels.items()}
        self.gaps = {name: gaps for name, gaps in self.gaps.items() if gaps.any()}
        self.levels = {name: column.unique() for name, column in self.own.items()}
        # A model of one unit is run inside a plate.
        self.plated = not self.inputs and all(not site.plates and not site.step.tensor.dim() for site in run.sites)
        self.rows = units
        self._made: dict[str, tuple[list[Tensor], Tensor]] = {}  # each argument of the last run, after its columns
        self.filler = {name: column[torch.arange(units) % len(frame)] for name, column in self.own.items()}
        with undisturbed(0):
            self.survey = self._call(Survey(0, {}), self.filler, _as_stored(units, len(frame)))
        self.fed = {column for each in self.inputs for column in each.columns}
        self.parents = {name: sorted(self.graph.project().parents(name)) for name in self.graph.observed}
        self._sort_sites(reading)
        self._count_rows()
        self.in_place = self.batch_size == units == len(frame)
        self._check_positions()
        self.order = self._order(len(frame))
        self.own, self.gaps = ({name: at[self.order] for name, at in each.items()} for each in (self.own, self.gaps))
        self._layouts: dict[Hashable, list[Observation]] = {}
        self._counts_levels: dict[Hashable, bool] = {}
        self._inverted, self._beyond = Counter[str](), Counter[str]()

    def _sort_sites(self, reading: Reading) -> None:
        statements, arguments = self.survey.statements, {each.name for each in self.inputs}
        named = {name: reading.columns.get(name, (name,)) for name in statements}
        self.columns = {name: of for name, of in named.items() if of[0] in self.graph.observed}
        seen = self.fed & {column for name, of in self.columns.items() if statements[name].observed for column in of}
        # The sites that are columns by name, and observe no argument.
        self.named = {name: of for name, of in self.columns.items() if seen.isdisjoint(of)}
        self.latent = {
            name: each
            for name, each in statements.items()
            if not (each.observed or each.deterministic or name in self.columns)
        }
        # A loop over the rows names its sites by row, so the graph must show that its column has a site.
        self.described = {
            *(column for of in self.columns.values() for column in of),
            *(column for name, of in reading.columns.items() if name not in arguments for column in of),
            *(head for _, head in self.graph.edges),
            *(set(self.graph.observed) - self.fed),
        }

    def _count_rows(self) -> None:
        """A model with no arguments has its own number of rows, and a subsampled one takes a few of them at a time."""
        sites = [self.survey.statements[name] for name in self.named]
        if not self.inputs and sites:
            plates = [self.survey.sizes[at.name] for at in sites[0].plates if at.name in self.survey.sizes]
            self.rows = plates[0] if plates else sites[0].value.numel() // len(next(iter(self.named.values())))
        self.plate = next((name for name, size in self.survey.sizes.items() if size == self.rows), None)
        self.batch_size = len(self.survey.indices[self.plate]) if self.plate else self.rows

    def _check_positions(self) -> None:
        """Units leave their places in a minibatch, and where a table of counts is written out."""
        for name, indices in self.survey.indices.items():
            if name != self.plate and len(indices) != self.rows:
                raise ValueError(
                    f"The plate {name!r} takes minibatches of groups or of their members, and audit takes only "
                    "minibatches of rows. Pass the model without its subsample_size, with the same fit."
                )
        fitted = [site.name for site in self.program.run.sites if site.kind == "param"]
        fitted += filter(self.is_shared, self.latent)
        placed = sorted(set(fitted).intersection(self.graph.nodes) - self.program.indexed)
        if placed and not self.in_place:
            raise ValueError(
                f"The model gives {placed[0]!r} to rows by their position, so each run must take all the frame's "
                "rows, once each. Size its plates to the frame and leave out subsample_size and counts=, or index "
                f"{placed[0]!r} by a column of labels."
            )

    def _order(self, recorded: int) -> Tensor:
        """A model that is conditioned on whole columns may hold their rows in any order, as after a transpose."""
        held: Columns = {}
        for name, of in self.named.items():
            statement = self.survey.statements[name]
            if statement.observed and not self.inputs and statement.value.numel() == recorded * len(of):
                held |= _split(statement.value, of)
        held = {name: column for name, column in held.items() if name in self.own}
        order = torch.arange(recorded)
        if held:
            none = torch.tensor(False)
            own = [self.own[name].masked_fill(self.gaps.get(name, none), torch.nan) for name in held]
            theirs, ours = (np.lexsort(torch.stack(each).float().numpy()) for each in (list(held.values()), own))
            order[theirs] = torch.from_numpy(ours)
        return order

    def row_dim(self, statement: Statement) -> int | None:
        """The dimension of a site's value along which the rows lie, if they lie along one."""
        for plate in statement.plates:
            if plate.name == self.plate or plate.size == self.rows:
                return statement.value.dim() + statement.dim_of(plate)
        return statement.value.shape.index(self.rows) if self.rows in statement.value.shape else None

    def is_shared(self, name: str) -> bool:
        """Whether several rows share each value of a latent site."""
        statement = self.latent[name]
        if name in self.graph.parameters or name in self.program.indexed:
            return True
        nested = math.prod(plate.size for plate in statement.plates) == self.rows
        return name in self.graph.nodes and self.row_dim(statement) is None and not nested

    def arguments(self, columns: Columns) -> dict[str, Any]:
        """The model's arguments, made from these columns."""
        for each in self.inputs:
            parts = [columns[name] for name in each.columns]
            # Most arguments are the same from run to run, and take longer to put together than the model does to run.
            if each.name not in self._made or any(map(operator.is_not, parts, self._made[each.name][0])):
                tensor = _like(torch.stack(parts, 1), each.tensor)
                self._made[each.name] = parts, tensor.reshape(-1, *each.tensor.shape[1:])
        # The model may write to what it is given.
        return {**{name: tensor.clone() for name, (_, tensor) in self._made.items()}, **self.program.kwargs}

    def slots(self, noise: Hashable, held: Mapping[str, Tensor]) -> Tensor:
        """The rows that a run with this noise takes. The model may pick its own minibatch."""
        if self.plate is None:
            return torch.arange(self.rows)
        return self._call(Survey(noise, held), self.filler).indices[self.plate]

    def draw(self, name: str, batch: Batch, known: Columns) -> Tensor:
        """A draw of a column, given the `known` ones, which include its parents.

        A model may count a column's levels, as `one_hot` does, and one that is set in every row has lost some. Where
        that matters, a few rows are lent to those levels, and get their own draws in a second run that lends others.
        """
        kept = {column: self._ends(column) for column in sorted(known.keys() & self.own.keys() & set(batch.replaced))}
        lost = {column: _absent(at, known[column]) for column, at in kept.items()}
        count, key = max(map(len, kept.values()), default=0), (name, *lost.items())
        if not any(lost.values()) or 2 * count > len(batch.slots) or not self._counts_levels.get(key, True):
            return self._draw(name, batch, known)

        def lending(rows: Tensor) -> Tensor:
            lent = {column: known[column].index_put((rows[: len(at)],), at) for column, at in kept.items()}
            return self._draw(name, batch, known | lent)

        first = torch.arange(count)
        drawn = lending(first).index_put((first,), lending(first + count)[first])
        if key not in self._counts_levels:
            self._counts_levels[key] = True
            with contextlib.suppress(ValueError):
                self._counts_levels[key] = not torch.allclose(self._draw(name, batch, known), drawn, equal_nan=True)
        return drawn

    def _ends(self, column: str) -> Tensor:
        """A column's levels or, if they are many, the least and the greatest."""
        levels = self.levels[column]
        return levels if len(levels) <= MOST_LENT else levels[[0, -1]]

    def _draw(self, name: str, batch: Batch, known: Columns) -> Tensor:
        values, settled = batch.own | known, known.keys()
        replay = self._run(batch, values, settled)
        site = next((site for site, of in self.named.items() if name in of and site in replay.statements), None)
        if site is None:
            return self._observed(name, batch, values, settled, replay)
        statement = replay.statements[site]
        drawn = _split(replay.draw(site) if statement.observed else statement.value, self.named[site])[name]
        if len(drawn) != len(batch.slots):
            raise ValueError(f"The model draws {name!r} for only some of its rows. Give its site a value for each.")
        return drawn

    def check_ranges(self) -> None:
        """Refuse a transform that could not give a fair share of the draws so far."""
        for name, beyond in self._beyond.items():
            if (share := beyond / self._inverted[name]) > MOST_BEYOND_RANGE:
                raise _not_invertible(name, f"cannot give {share:.0%} of the values that the model draws for it")

    def _call(self, replay: HoldSites, columns: Columns, circumstance: str = INTERVENED) -> HoldSites:
        try:
            with replay, pyro.plate("units", self.rows) if self.plated else contextlib.nullcontext():
                self.program.model(**self.arguments(columns))
        except Exception as error:
            raise ModelFailed(error, circumstance) from error
        return replay

    def _run(self, batch: Batch, values: Columns, settled: Collection[str]) -> HoldSites:
        """A site with `obs=` follows its argument, through any transform. One without is set directly."""
        changed: dict[str, Any] = {
            site: functools.partial(_set, of, {name: values[name] for name in of if name in settled})
            for site, of in self.named.items()
            if any(name in settled for name in of)
        }
        if self.plate:
            values = {name: self.filler[name].index_put((batch.slots,), values[name]) for name in self.fed}
        replay = HoldSites(batch.noise, batch.held, changed)
        # obs_mask= would draw a column afresh in the rows that lack it, though it has now been given to them.
        for site, of in self.columns.items():
            if f"{site}_observed" in self.columns and any(name in batch.replaced for name in of):
                changed[site] = lambda _, site=site: replay.statements[f"{site}_observed"].value
        return self._call(replay, values)

    def _observed(
        self, name: str, batch: Batch, values: Columns, settled: Collection[str], replay: HoldSites
    ) -> Tensor:
        """A draw of a column from the sites that observe it, in the column's own units."""

        def observe(column: Tensor) -> dict[str, Tensor]:
            return self._run(batch, values | {name: column}, settled).observations()

        layout = self._layout(name, batch, values, replay, observe)
        draws = {each.site: replay.draw(each.site) for each in layout}
        in_order = _in_order(layout, len(batch.slots))
        picks = slice(None) if in_order else _picks(name, layout, replay, draws, len(batch.slots))

        def gathered(sites: Mapping[str, Tensor]) -> Tensor:
            if in_order and (whole := sites[layout[0].site]).numel() == len(batch.slots):
                return whole.flatten().double()
            return torch.cat([sites[each.site].flatten()[each.elements].double() for each in layout])[picks]

        drawn = gathered(draws)
        if all(each.keeps_ends for each in layout) and _same(gathered(replay.observations()), values[name]):
            return drawn
        if not drawn.isfinite().all():
            return drawn

        def transform(column: Floats) -> Floats:
            return gathered(observe(torch.from_numpy(column))).numpy()

        levels = self.levels[name].numpy()
        points = levels[np.linspace(0, len(levels) - 1, len(drawn)).round().astype(int)]
        whole = all(np.array_equal(each, each.round()) for each in (levels, drawn.numpy()))
        try:
            roots, beyond = invert(transform, points, drawn.numpy(), whole=whole)
        except NotInvertible as error:
            raise _not_invertible(name, str(error)) from None
        self._inverted[name] += len(roots)
        self._beyond[name] += beyond
        return torch.from_numpy(roots)

    def _layout(self, name: str, batch: Batch, values: Columns, replay: HoldSites, observe: Any) -> list[Observation]:
        """Where a site takes a subset of the rows, which they are depends on the column's parents."""
        rows, shapes = len(batch.slots), tuple((site, at.shape) for site, at in replay.observations().items())
        subsets = any(shape and shape.numel() % rows for _, shape in shapes)
        key = name, shapes, *(hash(values[parent].numpy().tobytes()) for parent in self.parents[name] if subsets)
        if key not in self._layouts:
            if len(self._layouts) >= MOST_LAYOUTS:
                self._layouts.clear()
            low, high = self.levels[name][[0, -1]].tolist() if name in self.fed else (0, 1)
            self._layouts[key] = locate(observe, name, rows, low, high + (low == high))
        if not self._layouts[key]:
            raise ValueError(
                f"audit needs draws of {name!r}, and finds no site that gives them here. Give that column one site in "
                "a vectorised plate, with obs= its values for every row, or a one-to-one function of them."
            )
        return self._layouts[key]


def _as_stored(units: int, recorded: int) -> str:
    """How the model is first called."""
    counted = f", one for each unit that counts= gives the frame's {recorded}" if units != recorded else ""
    return (
        f"audit called it with {units} rows{counted}, and with numbers as the frame stores them. Size its plates by "
        "its arguments, as in pyro.plate('rows', len(y)), and give a column of labels the codes that the fit had."
    )


def _absent(levels: Tensor, column: Tensor) -> tuple[float, ...]:
    values = column.numpy()
    return tuple(level for level in levels.tolist() if level not in values)


def _same(seen: Tensor, given: Tensor) -> bool:
    """To within rounding. `torch.allclose` takes several times as long."""
    return bool((np.abs(seen.numpy() - given.numpy()) <= ROUNDING * np.abs(given.numpy())).all())


def _in_order(layout: Sequence[Observation], rows: int) -> bool:
    return len(layout) == 1 and torch.equal(layout[0].rows, torch.arange(rows))


def _picks(
    name: str, layout: Sequence[Observation], replay: HoldSites, draws: Mapping[str, Tensor], rows: int
) -> Tensor:
    """For each row, the place among the layout's elements of the one that describes it. Masks decide among several."""
    places = torch.cat([each.rows for each in layout])
    kept, counts = torch.ones(len(places), dtype=torch.bool), places.bincount(minlength=rows)
    if counts.max() > 1:
        masks = [replay.statements[each.site].counted(draws[each.site]).flatten()[each.elements] for each in layout]
        kept = torch.cat(masks) | (counts[places] == 1)
        counts = places[kept].bincount(minlength=rows)
    if (counts != 1).any():
        fault = "no site" if counts.min() == 0 else "several sites"
        raise ValueError(
            f"In some rows, {name!r} is observed by {fault}, so the model does not say what it would be there. Give "
            "each row one site, and leave a missing value out with poutine.mask or obs_mask=, not by indexing."
        )
    return kept.nonzero()[:, 0][places[kept].argsort()]


def _not_invertible(column: str, reason: str) -> ValueError:
    return ValueError(
        f"The model observes a function of {column!r} that {reason}, so audit cannot invert it. Add that function's "
        f"value to the data as a column and ask about that column, or give {column!r} a likelihood of its own."
    )


def _split(tensor: Tensor, columns: Sequence[str]) -> Columns:
    return dict(zip(columns, tensor.double().reshape(-1, len(columns)).T, strict=True))


def _set(columns: Sequence[str], values: Columns, drawn: Tensor) -> Tensor:
    """A site's draw, with some of its columns replaced."""
    table = torch.stack(list((_split(drawn, columns) | values).values()), dim=1)
    return _like(table, drawn).reshape(drawn.shape)


def _like(table: Tensor, like: Tensor) -> Tensor:
    """In the type of `like`, unless that would round it: a treatment level need not be a whole number."""
    fits = like.is_floating_point() or torch.equal(table.to(like.dtype).double(), table)
    return table.to(like.dtype if fits else torch.get_default_dtype())
