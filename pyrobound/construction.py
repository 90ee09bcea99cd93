"""From the user's arguments to a problem. The model and the data are read once, however many queries follow."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd

from pyrobound.assumptions import (
    Assumption,
    Censored,
    Compared,
    Keep,
    Mismeasured,
    Restrictions,
    Selected,
    restrictions_of,
)
from pyrobound.data import Data, Kind, Sample, Study
from pyrobound.data.censoring import check_event, with_floors
from pyrobound.data.derived import functions_of
from pyrobound.data.studies import StudyColumns
from pyrobound.data.subsample import Subsamples
from pyrobound.encoding import Encoder, rename_mean, require_order, resolve, same_value
from pyrobound.graphs.mixed import Graph
from pyrobound.isolation import check_device
from pyrobound.model import Reading, read
from pyrobound.model.names import listed
from pyrobound.nuisance.folds import FOLDS, CrossFitting, Learners
from pyrobound.problem import Problem
from pyrobound.query import Comparison, Mean, Query, Var, summands
from pyrobound.query.limits import refuse_intricate

Sharing = Literal["cause", "component"]
Claim = Assumption | Comparison
Claims = Iterable[Claim] | Claim
Inputs = Mapping[str, Any]
Frames: TypeAlias = pd.DataFrame | Study | Sequence[Study]

# A subsample is not drawn from fewer distinct rows than these, as it would be hardly faster to search.
FEW_ROWS = 4000


def claims_in(assume: Claims) -> list[Claim]:
    claims = [assume] if isinstance(assume, Assumption | Comparison | str | Query) else list(assume)
    for entry in claims:
        if not isinstance(entry, Assumption | Comparison):
            raise TypeError(f"assume= holds {entry!r}. It takes assumptions, such as Range('y', 0, 1) or Linear('y').")
    return claims


@dataclass(frozen=True, eq=False)
class Read:
    """A model and data, as read under what the assumptions say of the records."""

    reading: Reading
    graph: Graph
    data: Data
    samples: tuple[Sample, ...]
    subsample: str  # the note on the rows, if they are not all
    ends: Mapping[str, tuple[float, float]]  # of each column in all the rows, if so


@dataclass(frozen=True, eq=False)
class Source:
    """A model and its data. `pyrobound.bound` documents the fields."""

    model: Any
    data: Frames
    counts: str | None = None
    weights: str | None = None
    cluster: str | None = None
    kinds: Mapping[str, Kind] | None = None
    confounded: Iterable[Iterable[str]] | None = None
    hidden: Iterable[str] = ()
    inputs: Inputs | None = None
    model_kwargs: Mapping[str, Any] | None = None
    sharing: Sharing = "cause"
    seed: int = 0
    device: str = "cpu"
    learners: Any = None
    folds: int = FOLDS
    repeats: int | None = None
    _reads: dict[Hashable, Read] = field(default_factory=dict, init=False)
    # A copy with another graph on the same nodes shares these.
    _tables: dict[Hashable, Read] = field(default_factory=dict, repr=False)
    # A subsample has about this many rows of each study. All the subsamples share what they are drawn from.
    _rows: int | None = None
    _subsamples: dict[Hashable, Subsamples] = field(default_factory=dict, repr=False)
    _notes: set[str] = field(default_factory=set, repr=False)  # of the rows that have been drawn

    def __post_init__(self) -> None:
        # The model is read more than once, and a generator would be empty the second time.
        for name in ("confounded", "hidden"):
            object.__setattr__(self, name, _replayable(getattr(self, name)))

    def subsample(self, rows: int) -> Source:
        """The same, with about so many random rows of each study. Few distinct rows are all kept."""
        return replace(self, _rows=rows, _tables={}, _notes=set())

    @property
    def subsampled(self) -> bool:
        """Whether rows were left out of what has been drawn."""
        return any(self._notes)

    @property
    def length(self) -> int:
        """The distinct rows of the longest study that a subsample has been drawn from."""
        return max(each.length for each in self._subsamples.values())

    def pose(self, query: Query, assume: Claims = ()) -> Problem:
        """Check the inputs against one another."""
        problem = self.draft(query, assume)
        check_assumptions(problem)
        return problem

    def draft(self, query: Query, assume: Claims = ()) -> Problem:
        """The same, but for whether the assumptions suit the graph."""
        if not isinstance(query, Query):
            raise TypeError(f"The query is a {type(query).__name__}. Pass one such as ace('x', 'y') or E(Var('y')).")
        claims = claims_in(assume)
        refuse_intricate(query)
        found, stated, refuted = self.restricted(claims)
        restrictions = restrictions_of(stated)
        encode = Encoder(found.reading, found.graph, found.data, restrictions)
        compared = _compared(encode, claims)
        kept = {name for name in restrictions.kept if len(found.data.columns[name].levels) != 2}
        problem = Problem(
            # A result that does not need the user's function does not hold on to it.
            found.reading if restrictions.kept else replace(found.reading, program=None),
            found.graph,
            found.data,
            found.samples,
            query.with_means(functools.partial(rename_mean, found.reading)),
            encode(query),
            (*stated, *compared),
            restrictions.linear | restrictions.additive | kept,
            self.fitting,
            refuted,
            check_device(self.device),
            subsample=found.subsample,
        )
        _check_query(problem)
        if found.reading.program is not None:
            _check_joint(problem)
            _check_derived(problem)
        return problem

    def restricted(self, claims: Sequence[Claim]) -> tuple[Read, list[Assumption], str]:
        """What was read, the assumptions under their columns' names, and any range that the data contradict."""
        found = self._read(claims, {})
        stated = _stated(found, claims)
        outside, refuted = _outside_ranges(found, restrictions_of(stated))
        return self._read(claims, outside), stated, refuted

    @functools.cached_property
    def fitting(self) -> CrossFitting:
        learners = None if self.learners is None else Learners.read(self.learners)
        return CrossFitting(self.seed, self.folds, self.repeats, learners)

    @functools.cached_property
    def studies(self) -> list[Study]:
        options: dict[str, Any] = {"counts": self.counts, "weights": self.weights, "cluster": self.cluster}
        studies = [self.data] if isinstance(self.data, Study) else self.data
        if not isinstance(studies, list | tuple):
            return [Study(studies, **options)]
        if not studies or not all(isinstance(study, Study) for study in studies):
            raise TypeError("The data must be a pandas DataFrame, or a list of one or more Study(frame).")
        if given := [name for name, column in options.items() if column is not None]:
            raise ValueError(f"With studies, {given[0]}= belongs to each: Study(frame, {given[0]}=...).")
        return list(studies)

    def reading(self, studies: Sequence[Study]) -> Reading:
        frames = [study.frame for study in studies]
        options = {name: getattr(self, name) for name in ("inputs", "model_kwargs", "confounded", "hidden")}
        return read(self.model, pd.concat(frames) if len(frames) > 1 else frames[0], **options)

    def _read(self, claims: Sequence[Claim], clipped: Mapping[str, tuple[float, float]]) -> Read:
        proxies = {each.variable: each.proxy for each in claims if isinstance(each, Mismeasured) and each.proxy}
        flags = [each.variable for each in claims if isinstance(each, Selected) and each.variable]
        censored = [each for each in claims if isinstance(each, Censored)]
        key = (*proxies.items(), *flags, *clipped.items(), *(("censored", at.variable, at.event) for at in censored))
        if key in self._reads:
            return self._reads[key]
        if self.sharing not in ("cause", "component"):
            raise ValueError(f"sharing={self.sharing!r} is unknown. Choose 'cause' or 'component'.")
        if len(self.studies) > 1 and any(isinstance(each, Selected) for each in claims):
            raise ValueError("Selected describes one sample, and there are several studies. Pass only that one.")
        studies = _with_records(self.studies, proxies, flags)
        reading = _with_recorded_nodes(self.reading(studies), proxies, flags)

        def prepared(study: Study) -> Study:
            named = all(isinstance(label, str) for label in study.frame.columns.tolist())
            frame = study.frame if named else study.frame.rename(columns=str)
            inside = {name: frame[name].astype(float).clip(*ends) for name, ends in clipped.items() if name in frame}
            assigned = [resolve(reading, name, "randomized=") for name in study.assigned]
            return replace(study, frame=frame.assign(**inside) if inside else frame, randomized=assigned)

        kinds = {resolve(reading, name, "kinds="): kind for name, kind in (self.kinds or {}).items()}
        supports = {**reading.supports, **dict.fromkeys(flags, (0, 1))}
        graph = reading.graph.project() if self.sharing == "cause" else reading.graph.with_merged_causes()
        if key not in self._tables:
            ready = list(map(prepared, studies))
            events, observed = _events(censored, reading, ready), reading.graph.observed
            names = list(dict.fromkeys([*observed, *events.values()]))
            records, note = self._drawn(key, functools.partial(StudyColumns.of, ready, names, kinds, supports))
            data, samples = records.read(self.seed)
            if events:
                data = with_floors(data, events, observed)
                samples = (replace(samples[0], data=data),)
            self._tables[key] = Read(reading, graph, data, samples, note, self._subsamples[key].ends if note else {})
        return self._reads.setdefault(key, replace(self._tables[key], reading=reading, graph=graph))

    def _drawn(self, key: Hashable, records: Callable[[], StudyColumns]) -> tuple[StudyColumns, str]:
        """The records to read, and the note if they are a subsample."""
        if key not in self._subsamples:
            if self._rows is None:
                return records(), ""
            self._subsamples[key] = Subsamples(records())
        found = self._subsamples[key]
        if self._rows is None or found.length <= FEW_ROWS:
            return found.records, ""
        drawn, note = found.draw(self._rows, self.seed)
        self._notes.add(note)
        return drawn, note


def _stated(found: Read, claims: Sequence[Claim]) -> list[Assumption]:
    """The assumptions under their columns' names."""
    stated = [
        each.renamed(functools.partial(resolve, found.reading, where=repr(each)))
        for each in claims
        if isinstance(each, Assumption)
    ]
    restrictions = restrictions_of(stated)
    sloped = [name for edge in (*restrictions.slopes, *restrictions.curvatures) for name in edge]
    sloped += [name for order in restrictions.orders for name in (order.variable, order.by)]
    for name in (*restrictions.ranges, *restrictions.linear, *restrictions.additive, *sloped):
        require_order(found.data.columns[name])
    for name in sorted(restrictions.linear):
        if sources := sorted(found.reading.derived_from & found.graph.parents(name)):
            raise ValueError(
                f"Linear({name!r}) is linear in the columns {sources}, and would leave out what inputs= derives "
                f"from them. Use Additive({name!r}), or pass a column if the treatment does not change it."
            )
    return stated


def _compared(encode: Encoder, claims: Sequence[Claim]) -> list[Compared]:
    comparisons = [each for each in claims if isinstance(each, Comparison)]
    for excess in (excess for each in comparisons for excess in each.excesses):
        refuse_intricate(excess)
    return [Compared(each, tuple(map(encode, each.excesses))) for each in comparisons]


def with_claims(problem: Problem, claims: Sequence[Claim]) -> Problem:
    """A problem under more assumptions, on the same rows, so that it shares their fits."""
    for each in (each for each in claims if isinstance(each, Censored | Keep | Mismeasured | Selected)):
        raise ValueError(f"{each!r} changes how the model or the data are read. Pass it to bound, in assume=.")
    stated = _stated(
        read := Read(problem.reading, problem.graph, problem.data, problem.samples, problem.subsample, {}), claims
    )
    added = restrictions_of(stated)
    encode = Encoder(problem.reading, problem.graph, problem.data, restrictions_of([*problem.assumptions, *stated]))
    outside, refuted = _outside_ranges(read, added)
    for name, ends in outside.items():
        if len(problem.samples) > 1:
            raise ValueError(f"Some values of {name!r} lie outside that range. Pass it to bound, in assume=.")
        data = problem.data
        problem = problem.with_data(data.with_column(name, data.values[name].clip(*ends)))
    found = replace(
        problem,
        assumptions=(*problem.assumptions, *stated, *_compared(encode, claims)),
        rangeless=problem.rangeless | added.linear | added.additive,
        refuted=refuted or problem.refuted,
        programmes={},
    )
    check_assumptions(found)
    return found


def _replayable(value: Any) -> Any:
    return [_replayable(each) for each in value] if isinstance(value, Iterator | list) else value


def _with_records(studies: Sequence[Study], proxies: Mapping[str, str], flags: Sequence[str]) -> Sequence[Study]:
    """The studies, with each proxy copied under its variable's name, and a column of ones for selection."""
    for variable, proxy in proxies.items():
        if not any(proxy in study.frame for study in studies):
            raise ValueError(f"Mismeasured({variable!r}) names the proxy {proxy!r}, which is not a column. Name one.")
        if any(variable in study.frame for study in studies):
            raise ValueError(f"{variable!r} has both a column and the proxy {proxy!r}. Drop the column, or proxy=.")
    for name in flags:
        if any(name in study.frame and not (study.frame[name] == 1).all() for study in studies):
            raise ValueError(
                f"Selected({name!r}) says that every row has {name} = 1, and some do not. If the rows that were not "
                "selected are in the frame, leave their unknown values missing, and drop Selected."
            )
    if not (proxies or flags):
        return studies

    def added(frame: pd.DataFrame) -> dict[str, Any]:
        return {name: frame[proxy] for name, proxy in proxies.items() if proxy in frame} | dict.fromkeys(flags, 1)

    return [replace(study, frame=study.frame.assign(**added(study.frame))) for study in studies]


def _events(censored: Sequence[Censored], reading: Reading, studies: Sequence[Study]) -> dict[str, str]:
    """For each censored time, the column that says where it is exact."""
    events: dict[str, str] = {}
    for each in censored:
        name = resolve(reading, each.variable, repr(each))
        if len(studies) > 1:
            raise ValueError(f"{each!r} describes one sample, and there are several studies. Pass only that one.")
        if events.setdefault(name, each.event) != each.event:
            raise ValueError(f"{name!r} is censored by both {events[name]!r} and {each.event!r}. Name one column.")
        if each.event in reading.graph.project().ancestors(name) & set(reading.graph.observed):
            raise ValueError(
                f"{each!r} says that {each.event!r} tells how {name!r} was recorded, and the model makes it a cause "
                f"of {name!r}. Take it out of the model, or pass hidden=[{each.event!r}]."
            )
        check_event(studies[0].frame, name, each.event)
    return events


def _with_recorded_nodes(reading: Reading, proxies: Mapping[str, str], flags: Sequence[str]) -> Reading:
    """A variable takes its proxy's place among the observed nodes."""
    graph = reading.graph
    if not (proxies or flags):
        return reading
    for name in {*proxies, *flags} - set(graph.nodes):
        raise ValueError(f"An assumption names {name!r}, which is not in the model. Add it, with its edges.")
    hidden = {*graph.hidden, *(set(proxies.values()) & set(graph.nodes))} - {*proxies, *flags}
    return replace(reading, graph=Graph(graph.nodes, graph.edges, graph.bidirected, hidden, graph.parameters))


def _check_query(problem: Problem) -> None:
    if isinstance(problem.encoded, Mean):
        parts = [(weight, repr(part)) for weight, part in summands(problem.encoded.expression) if isinstance(part, Var)]
        if len(parts) == 2 and parts[0] == (-parts[1][0], parts[1][1]):
            raise ValueError(f"The treated and control levels are the same in {problem.query}. Give two that differ.")
    for outcome in problem.outcomes:
        low, high = problem.range(outcome)
        if low == high:
            raise ValueError(
                f"The outcome {outcome!r} is {low:g} in every row, so the data do not show what else it can be. "
                f"Declare that, as in assume=[Range({outcome!r}, 0, 1)]."
            )


def _check_joint(problem: Problem) -> None:
    """A reduced form, whose one site gives both treatment and outcome from their causes, says nothing of the effect."""
    graph = problem.reading.graph
    for pair in graph.bidirected:
        for treatment, outcome in (pair, pair[::-1]):
            is_asked = treatment in problem.treatments and outcome in problem.outcomes
            if is_asked and outcome not in graph.descendants(treatment) | graph.ancestors(treatment):
                raise ValueError(
                    f"One site gives both {treatment!r} and {outcome!r}, and computes neither from the other, so the "
                    f"effect would be 0 by construction. Compute the mean of {outcome!r} from the column "
                    f"{treatment!r}, or write the graph as text."
                )


def _check_derived(problem: Problem) -> None:
    """Refuse a column that an intervention would change, and that the Pyro model would hold fixed."""
    graph, means = problem.graph, [problem.encoded, *problem.restrictions.excesses]
    settings = (name for mean in means for each in mean.variables(nested=True) for name, _ in each.settings)
    if not (treatments := set(settings)):
        return
    for cause in sorted(graph.descendants(*treatments) & problem.involved):
        # Where the model makes one of the two a cause of the other, it has said which way the function goes.
        suspects = problem.involved - graph.descendants(cause) - graph.ancestors(cause) - treatments
        others = problem.involved - graph.descendants(cause)
        if derived := functions_of(problem.data, cause, sorted(suspects), sorted(others)):
            raise ValueError(
                f"In the data, {cause!r} determines {listed(derived)}, alone or with other columns. The model "
                f"holds such a column fixed when {cause!r} changes. Compute it in the model, or put its formula in "
                "place of its name in inputs=, as ['t', 'w', lambda t, w: t * w]. If it does stay fixed, write the "
                "graph as text."
            )


def check_assumptions(problem: Problem) -> None:
    graph, restrictions = problem.graph, problem.restrictions
    for variable, parent in (*restrictions.slopes, *restrictions.curvatures):
        if parent not in graph.parents(variable):
            raise ValueError(
                f"An assumption restricts how {variable!r} responds to {parent!r}, which is not one of its parents "
                f"{sorted(graph.parents(variable))}. The variable comes first, as in Monotone('outcome', 'treatment')."
            )
    for name, _ in restrictions.curvatures:
        column = problem.data.columns[name]
        if column.labelled or (column.discrete and name not in restrictions.ranges):
            raise ValueError(
                f"A concave or convex {name!r} must be able to lie between its levels, and it is {column.describe()}. "
                f"Give it as numbers, and declare Range({name!r}, low, high)."
            )
    for order in restrictions.orders:
        if order.treatment and order.variable not in graph.descendants(order.treatment):
            raise ValueError(
                f"An assumption says how units select {order.treatment!r} by their {order.variable!r}, which it does "
                "not cause. The outcome comes first, as in MonotoneSelection('outcome', 'treatment')."
            )
    for name in restrictions.gammas:
        if name not in problem.involved and graph.component(name) & problem.treatments:
            raise ValueError(
                f"Sensitivity({name!r}) must name a treatment or a cause of one. If it is an instrument, add its edge "
                "into the treatment."
            )
        rest = graph.subgraph(set(graph.observed) - {name})
        if not graph.component(name) & rest.ancestors(*set(problem.outcomes) - {name}):
            raise ValueError(
                f"No unmeasured confounder of {name!r} affects the query, so Sensitivity({name!r}) has nothing to "
                f"limit. Add one, as in confounded=[{(name, problem.outcomes[0])!r}]."
            )
    for trends in restrictions.trends:
        for name in (trends.variable, trends.treatment, *trends.before):
            require_order(problem.data.columns[name])
        if len((column := problem.data.columns[trends.treatment]).levels) != 2:
            raise ValueError(f"{trends!r} needs a binary treatment, and {column.name!r} is {column.describe()}.")
        if moved := sorted(graph.descendants(trends.treatment).intersection(trends.before)):
            raise ValueError(f"{trends!r} lists {moved[0]!r} in before=, and the treatment causes it. Leave it out.")
    for name in restrictions.partial_r2:
        if not graph.component(name) & graph.ancestors(*problem.outcomes) - {name}:
            raise ValueError(
                f"No unmeasured confounder of {name!r} affects the query, so PartialR2({name!r}) has nothing to limit. "
                f"Add one, as in confounded=[{(name, problem.outcomes[0])!r}]."
            )
    for name in restrictions.kept if problem.reading.program is None else ():
        raise ValueError(f"Keep({name!r}) needs a Pyro model, whose mechanism it keeps. A graph has none.")


def _outside_ranges(found: Read, restrictions: Restrictions) -> tuple[dict[str, tuple[float, float]], str]:
    """The declared ranges that the data leave, and what to say if that is by more than rounding."""
    data, outside, refuted = found.data, {}, ""
    for name, (low, high) in restrictions.ranges.items():
        # The rows that a subsample leaves out can contradict a range too. A censored time says only that it is more.
        ends = found.ends.get(name, ())[name in data.floors :]
        exact, values = np.append(data.values[name], ends), np.append(data.followed(name), ends)
        beyond = (exact < low) | (values > high)
        if beyond.any():
            outside[name] = (low, high)
        for end in filter(math.isfinite, (low, high)):
            beyond &= ~same_value(values, end)
        if beyond.any():
            share = "some" if found.subsample else f"{data.weight[beyond].sum():.2%}"
            refuted = (
                f"Range({name!r}, {low:g}, {high:g}): {share} of the data lie outside it, as {name} runs from "
                f"{np.nanmin(values):.6g} to {np.nanmax(values):.6g}. Widen the range or check the units"
            )
    return outside, refuted
