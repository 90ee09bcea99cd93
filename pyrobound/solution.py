"""The record that every engine returns, and the steps by which it gets there."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from pyrobound.data import Data, Floats
from pyrobound.data.nuisances import Nuisances
from pyrobound.inference.joining import Moved
from pyrobound.inference.noise import Sampling
from pyrobound.query import Query

T = TypeVar("T")
End = Literal["lower", "upper"]
Status = Literal["sharp", "certified", "estimated", "searched", "unconverged", "unchecked"]
Scores = Callable[[float | None], Floats]
ENDS: tuple[End, End] = ("lower", "upper")
SIGNS: dict[End, float] = {"lower": -1.0, "upper": 1.0}


class Unsuitable(ValueError):
    """An engine cannot take this problem."""


class Unused(ValueError):
    """An assumption bears on the query, and no solver can use it."""


class Contradiction(ValueError):
    """No model meets all the assumptions, whatever the data."""


class Interval(NamedTuple):
    """A closed interval."""

    lower: float
    upper: float

    def hull(self, *others: Interval) -> Interval:
        """The least interval that holds this one and the others, even if their ends have crossed."""
        ends = [float(end) for interval in (self, *others) for end in interval]
        return Interval(min(ends), max(ends))

    def holds(self, other: Interval, slack: float = 0.0) -> bool:
        return self.lower - slack <= other.lower and other.upper <= self.upper + slack

    def moved_from(self, other: Interval) -> Floats:
        """How far each end lies above the other's. An infinite end counts as not having moved."""
        return np.subtract(self, other, out=np.zeros(2), where=np.isfinite(self) & np.isfinite(other))

    def __str__(self) -> str:
        return f"[{self.lower:.4g}, {self.upper:.4g}]"


EVERYTHING = Interval(-math.inf, math.inf)


@dataclass(frozen=True)
class Progress:
    """Where a search stands after one step."""

    stage: str
    interval: Interval  # the current bounds; they are not an answer until `result()` has checked them
    done: bool = False
    attained: Interval | None = None  # by the best models so far; an end that has none yet is NaN


@dataclass(frozen=True)
class Mixtures:
    """Witnesses for any values within `attained`: a share of the units follows the model of the other end."""

    build: Callable[[End, float], Any]
    attained: Interval

    def __call__(self, wanted: Interval, end: End) -> Any:
        gap = abs(getattr(wanted, end) - getattr(self.attained, end))
        return self.build(end, gap and gap / (self.attained.upper - self.attained.lower))


@dataclass(frozen=True, eq=False)
class ConditionalScores:
    """Scores whose means, among the rows with any one value of the covariates in `given`, bound the query there."""

    data: Data
    given: frozenset[str]
    values: Floats  # by end and row
    lacking: NDArray[np.bool_]  # the rows without overlap, whose scores are those of no assumption


Conditional = Callable[[], ConditionalScores]


def scored_rows(data: Data, given: Iterable[str], scores: Scores, lacking: NDArray[np.bool_]) -> ConditionalScores:
    """For a solver whose scores are doubly robust given these covariates."""
    return ConditionalScores(data, frozenset(given), scores(None), lacking)


def conditional_ends(lower: Conditional | None, upper: Conditional | None) -> Conditional | None:
    """The lower end of one solution's scores, and the upper end of another's on the same rows."""
    return lower if lower is upper else lower and upper and functools.partial(_both_ends, lower, upper)


def _both_ends(lower: Conditional, upper: Conditional) -> ConditionalScores:
    first, second = lower(), upper()
    values = np.array([first.values[0], second.values[1]])
    return ConditionalScores(first.data, first.given & second.given, values, first.lacking | second.lacking)


@dataclass(frozen=True)
class Solution:
    """An engine's answer. `witness` builds the Pyro model for one end when it is asked for."""

    answer: Interval
    inner: Interval
    outer: Interval
    status: Status
    stopped: str
    witness: Callable[[End], Any]
    identified: bool
    sampling: Sampling  # draws of the answer's ends, as other samples might have given them
    recheck: Callable[[], Interval] | None = None  # works out afresh what the certificate proves
    solver_trusted: bool = False  # whether `outer` may be narrower than that, on a solver's word
    relied_on: tuple[str, ...] = ()  # defaults that the engine added to the user's assumptions
    ranges_used: tuple[str, ...] = ()  # variables whose range an end rests on
    notes: tuple[str, ...] = ()
    refuted: str = ""  # the constraint that the data contradict; the answer is then for the nearest data that fit
    # Where the witnesses speak for less than was asked: the rows that they reproduce, and the query as it was restated.
    rows: Mapping[End, Data] = field(default_factory=dict)
    restated: Query | None = None
    claimed: Mapping[End, float] = field(default_factory=dict)  # its values in them, if those are not `inner`
    unused: Mapping[str, str] = field(default_factory=dict)  # why it does without some assumptions, by their reprs
    exhaustive: bool = False  # with enough rows its ends would be sharp, so no other solver has anything to add
    # By end and row, scores whose mean is that end: as they are, or if the outcome were this value, or with NaN any.
    scores: Scores | None = None
    conditional: Conditional | None = None  # `subgroups.scores` says for which problems these hold
    mixtures: Mixtures | None = None
    fits: tuple[Nuisances, ...] = ()  # the cross-fitted regressions and the weights that its ends use
    lacking: float = 0.0  # the share of the units without overlap
    trained: bool = False  # whether networks were trained for it

    @property
    def proven(self) -> bool:
        return self.answer == self.outer and self.status not in ("unchecked", "estimated")

    def cut_short(self, stopped: str) -> Solution:
        """Work that did not end answers with its outer interval."""
        sampling = Moved(self.sampling, self.answer, self.outer)
        return replace(self, answer=self.outer, sampling=sampling, status="unconverged", stopped=stopped)

    def widened(self, misfit: float, spread: float) -> Solution:
        """A witness that misses the data by so many standard deviations may miss the query by as many."""
        lower, upper = self.answer.lower - misfit * spread, self.answer.upper + misfit * spread
        answer = Interval(max(lower, self.outer.lower), min(upper, self.outer.upper))
        note = f"A witness misses the data by {misfit:.2f} standard deviations, so each bound was widened by as many."
        sampling = Moved(self.sampling, self.answer, answer)
        return replace(self, answer=answer, sampling=sampling, status="searched", notes=(*self.notes, note))

    def require_used(self) -> None:
        for name, reason in self.unused.items():
            raise Unused(f"{name} cannot be used, because {reason}. Leave it out to get the bounds without it.")

    def proves(self) -> Interval:
        return self.recheck() if self.recheck else self.outer


def grade(fitted: bool, identified: bool, attained: bool) -> Status:
    """The one rule for a status. `attained` says that models of the graph reach both ends."""
    if fitted:
        return "estimated" if identified else "searched"
    return "sharp" if attained else "certified"


def witness_from(sources: Mapping[End, tuple[Solution, End]], end: End) -> Any:
    """For a solution whose witnesses are those of others."""
    solution, own = sources[end]
    return solution.witness(own)


Work = Generator[str, None, Solution]  # it yields the name of each stage


def finish(stages: Generator[Any, None, T]) -> T:
    """Take all the steps at once, and give what they return."""
    try:
        while True:
            next(stages)
    except StopIteration as finished:
        return finished.value


def missing_note(data: Data, name: str) -> str:
    share = data.weight @ np.isnan(data.values[name])
    return f"{name} is missing in {share:.1%} of the data, and may be anywhere in its range there."


def projection_note(moved: float, refuted: bool, claims: Sequence[str] = ()) -> str:
    model = f"No model with {' and '.join(claims)}" if claims else "No model"
    return (
        f"{model} fits these rows exactly. The bounds are for the nearest data that do, with {moved:.2%} of the "
        f"probability mass moved, which is {'more than' if refuted else 'within'} what sampling error explains."
    )


class Staged(ABC):
    """An engine written as a generator of its stages' names. It can be stopped between steps, or within one."""

    def __init__(self) -> None:
        self.done, self._stages = False, self.stages()

    @abstractmethod
    def _run(self) -> Generator[str]: ...

    @property
    @abstractmethod
    def so_far(self) -> Interval:
        """An outer interval."""

    @property
    def attained(self) -> Interval | None:
        return None

    @abstractmethod
    def solution(self, stopped: str) -> Solution:
        """A valid answer, at any time. `stopped` says why the work ended, if it is not done."""

    def stages(self) -> Generator[str]:
        yield from self._run()
        self.done = True

    def completed(self) -> Work:
        """Every stage, and then the answer."""
        yield from self.stages()
        return self.solution("converged")

    def step(self) -> Progress:
        stage = next(self._stages, None)
        if stage is None and not self.done:
            raise RuntimeError("This search was interrupted. Take its result, or start a new one.")
        return Progress(stage or "done", self.so_far, self.done, self.attained)
