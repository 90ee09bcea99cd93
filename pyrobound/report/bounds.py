"""What a result shows, whether it was just worked out or was loaded from a file."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from pyrobound.compiler.model import CausalModel
from pyrobound.exports import format_bounds
from pyrobound.graphs.mixed import Graph
from pyrobound.inference.margins import Cover, Margins
from pyrobound.inference.noise import Sampling
from pyrobound.report.answer import answer_frame, plot_answer
from pyrobound.report.posterior import Posterior
from pyrobound.report.saving import save
from pyrobound.report.subgroups import SubgroupBounds
from pyrobound.report.summary import Summary
from pyrobound.report.verification import Verification
from pyrobound.solution import ENDS, End, Interval, Status
from pyrobound.subgroups.cells import Bins

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from pyrobound.compiler.neural import NeuralModel
    from pyrobound.compiler.tabulated import Population
    from pyrobound.problem import Problem
    from pyrobound.report.diagnostics import Diagnostics


@dataclass(frozen=True, eq=False, repr=False)
class Bounds(ABC):
    """The range of effects that the data's distribution allows. `confidence` adds sampling error."""

    query: str
    lower: float
    upper: float
    inner: Interval  # what the two witnesses attain
    outer: Interval  # holds every value that the data's distribution allows
    status: Status
    proven: bool  # whether the bounds equal `outer`, and so depend on no fitted model
    stopped: str  # why the computation ended
    identified: bool  # whether the graph and the assumptions alone give a point
    graph: Graph
    assumptions: tuple[str, ...]  # all that the answer rests on besides the graph, defaults included
    columns: dict[str, str]  # how each column was read
    notes: tuple[str, ...]

    @property
    @abstractmethod
    def slack(self) -> tuple[str, ...]:
        """The stated assumptions that do not bind: without any one of them, the bounds are the same.

        The problem is solved again for each, when this is first asked for.

        >>> import pandas as pd, pyrobound as pb
        >>> data = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [30, 20, 10, 40]})
        >>> effect = pb.ace("x", "y")
        >>> pb.bound("x -> y; x <-> y", data, effect, assume=[effect >= 0, effect <= 0.9], counts="n").slack
        ('E[y | do(x=1)] - E[y | do(x=0)] <= 0.9',)
        """

    @property
    @abstractmethod
    def diagnostics(self) -> Diagnostics:
        """The nuisance fits: held-out predictions by row, their accuracy, overlap, balance and sample size."""

    @abstractmethod
    def narrowing(self, candidates: Any = None) -> Any:
        """The bounds under each further assumption, from the narrowest. Never choose one for its answer.

        A candidate is an assumption, a comparison, or a list of them, and a dict gives them names. By default they are
        the usual ones that suit the problem.

        >>> import pandas as pd, pyrobound as pb
        >>> data = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [30, 20, 10, 40]})
        >>> result = pb.bound("x -> y; x <-> y", data, pb.ace("x", "y"), counts="n")
        >>> result.narrowing([pb.Monotone("y", "x")]).to_frame()["width"].round(9).tolist()
        [1.0, 0.7]
        """

    @property
    @abstractmethod
    def _margins(self) -> Margins: ...

    @property
    @abstractmethod
    def _summary(self) -> Summary: ...

    @property
    def _sampling(self) -> Sampling:
        """Only a result that still has its problem can draw its ends afresh."""
        raise NotImplementedError

    @property
    def _posed(self) -> Problem | None:
        """The problem, if the result still has it."""
        return None

    @property
    def _full_summary(self) -> Summary:
        """With what only solving again can tell, which saving does not wait for."""
        return self._summary

    @abstractmethod
    def _witness(self, end: End) -> CausalModel: ...

    @abstractmethod
    def _stored(self, end: End) -> Population | NeuralModel:
        """A witness, in the form in which it is saved."""

    def confidence(self, level: float = 0.95, cover: Cover = "effect") -> Interval:
        """The bounds with their sampling error: the interval to publish.

        It covers the true effect in at least `level` of samples (Imbens and Manski, 2004). With `cover="set"` it covers
        the whole identified set, and is a little wider.

        >>> import pandas as pd, pyrobound as pb
        >>> data = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [300, 200, 100, 400]})
        >>> [round(end, 2) for end in pb.bound("x -> y; x <-> y", data, pb.ace("x", "y"), counts="n").confidence()]
        [-0.32, 0.72]
        """
        if self.status == "unchecked":
            raise ValueError(
                "engine='paper' carries no guarantee, so it has no confidence interval. Use engine='auto'."
            )
        return Interval(*self._margins.interval(level, cover))

    def witness(self, end: End) -> CausalModel:
        """A Pyro model that reproduces the data, and whose effect is the "lower" or "upper" limit of `inner`."""
        if end not in ENDS:
            raise ValueError(f"There is no {end!r} bound. Ask for witness('lower') or witness('upper').")
        return self._witness(end)

    @abstractmethod
    def by(self, *covariates: str, bins: Bins = None) -> SubgroupBounds:
        """The bounds as a function of these covariates, by default all of them, and the policy that they support.

        `bins` groups a numerical covariate: `4` gives four groups of equal size, and `{"age": [40, 60]}` cut points.
        """

    @abstractmethod
    def posterior(self, draws: int = 1000) -> Posterior:
        """Draws of both bounds, under a Dirichlet posterior for the data's distribution."""

    @abstractmethod
    def to_arviz(self, draws: int = 1000, witness: End | None = None) -> Any:
        """The posterior of the bounds, for ArviZ. With `witness`, also the data and that witness's replicates."""

    @abstractmethod
    def verify(self) -> Verification:
        """Simulate from both witnesses, and recompute the certificate of `outer`."""

    @abstractmethod
    def baselines(self, level: float = 0.95) -> Any:
        """The usual point estimates of the same average effect, from `pyrobound.estimators.baselines`."""

    @abstractmethod
    def plot_witness(self, end: End, variable: str | None = None, ax: Axes | None = None) -> Axes:
        """One variable's distribution in the data and in a witness, and there under the query's interventions."""

    @abstractmethod
    def plot_progress(self, ax: Axes | None = None) -> Axes:
        """What had been attained, and what had been proven, after each step of the search."""

    def plot(
        self,
        ax: Axes | None = None,
        confidence: float | None = 0.95,
        beside: Mapping[str, Any] | None = None,
        *,
        inner: bool = False,
        outer: bool = False,
    ) -> Axes:
        """The bounds and their confidence interval, above the baselines that apply.

        `beside` takes the baselines' place, with a dict of numbers, intervals and results, which may be empty.
        `inner` and `outer` add a row for those intervals.
        """
        return plot_answer(self, ax, confidence, beside, inner, outer)

    def to_latex(
        self, confidence: float | None = 0.95, *, digits: int | None = None, caption: str = "", label: str | None = None
    ) -> str:
        """The bounds and their confidence interval, rounded outward, as a table that needs booktabs."""
        frame = answer_frame(self, confidence)
        return format_bounds(frame, "latex", confidence=confidence, digits=digits, caption=caption, label=label)

    def to_markdown(self, confidence: float | None = 0.95, *, digits: int | None = None, caption: str = "") -> str:
        """The same table in Markdown."""
        frame = answer_frame(self, confidence)
        return format_bounds(frame, "markdown", confidence=confidence, digits=digits, caption=caption)

    def summary(self) -> str:
        """The bounds and their confidence interval, anything alarming, what they rest on, and what binds."""
        return self._full_summary.text()

    def to_frame(self, confidence: float | None = None) -> pd.DataFrame:
        """One row, whose index is the query. With a level, it holds the confidence interval too."""
        spans = {"inner": self.inner, "outer": self.outer}
        spans |= {} if confidence is None else {"confidence": self.confidence(confidence)}
        row = {"lower": self.lower, "upper": self.upper}
        row |= {f"{name}_{end}": getattr(span, end) for name, span in spans.items() for end in ENDS}
        flags = {"status": self.status, "proven": self.proven, "identified": self.identified, "stopped": self.stopped}
        return pd.DataFrame(row | flags, index=pd.Index([self.query], name="query"))

    def save(self, path: str | os.PathLike[str], witnesses: bool = False) -> None:
        """Write a file for `pyrobound.load`. Only `witnesses` that are not neural can put rows of the data in it."""
        save(path, [(self, "")], witnesses)

    def __repr__(self) -> str:
        return f"Bounds({self.query} in {Interval(self.lower, self.upper)}, {self.status})"

    def _repr_html_(self) -> str:
        return self._full_summary.html()


class Refuted(ValueError):
    """The data contradict, beyond sampling error, a constraint that the bound relies on."""

    def __init__(self, constraint: str, nearest: Callable[[], Bounds]) -> None:
        super().__init__(
            f"The data contradict {constraint}. This error's .nearest holds the bounds for the closest data that fit."
        )
        self.constraint, self._nearest = constraint, nearest

    @cached_property
    def nearest(self) -> Bounds:
        """The bounds at the closest distribution that meets the constraint."""
        return self._nearest()

    def __reduce__(self) -> tuple[type[Refuted], tuple[str, Callable[[], Bounds]]]:
        # A pool of processes pickles errors, and would hang on one that it cannot rebuild.
        return Refuted, (self.constraint, self._nearest)
