"""A model's posterior for a query, beside what the data alone allow."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pyrobound.data import Floats
from pyrobound.report.answer import wording
from pyrobound.report.bounds import Bounds
from pyrobound.report.plots import draw_draws
from pyrobound.report.posterior import as_tree
from pyrobound.report.summary import WIDTH
from pyrobound.solution import Interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """A posterior beside the bounds. `draws` are of the query under that posterior. Both intervals are at `level`.

    `redrawn` names the covariates that were drawn from the model, and are not the rows' own.
    """

    draws: Floats
    bounds: Bounds
    level: float
    redrawn: tuple[str, ...] = ()

    @property
    def credible(self) -> Interval:
        """The posterior's central interval."""
        return Interval(*np.quantile(self.draws, [(1 - self.level) / 2, (1 + self.level) / 2]).tolist())

    @property
    def confidence(self) -> Interval:
        """What the data allow under the model's graph and the stated assumptions, whatever its form and priors."""
        return self.bounds.confidence(self.level)

    @property
    def assumed(self) -> float:
        """The share of that interval which only the model's form and priors rule out."""
        allowed = self.confidence
        kept = np.ptp(np.clip(self.credible, *allowed))
        return float(1 - kept / np.ptp(allowed)) if allowed.lower < allowed.upper else 0.0

    @property
    def outside(self) -> float:
        """The posterior's mass outside that interval. Much more than 1 - `level` says that the model misfits."""
        return float(np.mean(self.draws != self.draws.clip(*self.confidence)))

    def summary(self) -> str:
        level, bounds = f"{100 * self.level:g}%", Interval(self.bounds.lower, self.bounds.upper)
        text = (
            f"The model's posterior puts {self.bounds.query} in {self.credible} ({level}). With the model's graph, "
            f"the data allow {bounds}, or {self.confidence} at {level} confidence. So {self.assumed:.0%} of what the "
            "data allow is ruled out by the model's form and priors, and not by the data."
        )
        if self.outside > 0.5:
            text += f" {self.outside:.0%} of the posterior lies outside what the data allow: check the model's fit."
        if self.redrawn:
            text += (
                f" {', '.join(self.redrawn)} came from the model and not from the rows, because the fit has no draws "
                "by row of a hidden cause that they share with the outcome."
            )
        return textwrap.fill(text, WIDTH, break_on_hyphens=False)

    def plot(self, ax: Axes | None = None) -> Axes:
        """The posterior, inside the bounds."""
        bounds = Interval(self.bounds.lower, self.bounds.upper)
        return draw_draws(self.draws, bounds, self.confidence, self.level, str(wording(self.bounds)), ax)

    def to_arviz(self) -> Any:
        """For ArviZ: `effect` from the model beside draws of the `lower` and `upper` bounds."""
        return as_tree({"effect": self.draws, **self.bounds.posterior(len(self.draws)).variables()}, {})

    __repr__ = summary
