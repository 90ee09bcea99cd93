"""The errors that more than one stage of reading can raise."""

from __future__ import annotations

from collections.abc import Iterable

from pyro.poutine import Trace
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.do_messenger import DoMessenger

from pyrobound.model.names import listed


class Unreadable(ValueError):
    """The model runs, but its causal graph cannot be read from it."""


class TooFewRows(Exception):
    """The model draws minibatches of `batch` rows, and was given fewer."""

    def __init__(self, plate: str, batch: int) -> None:
        super().__init__(f"The plate {plate!r} has a subsample_size of {batch}, which is more than its size.")
        self.batch = batch


def wrapped(handler: DoMessenger | ConditionMessenger) -> Unreadable:
    """The error for a handler that already answers a query."""
    names = list(handler.data.nodes if isinstance(handler.data, Trace) else handler.data)
    name = names[0] if names else "x"
    if isinstance(handler, DoMessenger):
        return Unreadable(
            f"The model is wrapped in poutine.do, which sets {listed(names)}. Pass the model that made the data, and "
            f"put the intervention in the query, as pb.E(pb.Var('outcome').do({{{name!r}: value}}))."
        )
    return Unreadable(
        f"The model is wrapped in poutine.condition, which fixes {listed(names)}. Pass the plain model: its sites are "
        f"matched to the data by name. Put a condition in the query, as pb.E(..., given=pb.Var({name!r}) == value)."
    )


def stray(name: str, what: str) -> Unreadable:
    """The error for per-row values that came from a closure, a global or a buffer."""
    return Unreadable(
        f"The site {name!r} uses {what}, which has a value for each row but comes from no site or column. Make it an "
        "argument of the model, and name its column in inputs=."
    )


def interference(name: str, causes: Iterable[str], how: str) -> Unreadable:
    """The error for a site that sees other rows."""
    return Unreadable(
        f"The site {name!r} depends on other rows' values of {listed(causes)} ({how}). That is interference, and the "
        "bounds need each row to be a unit of its own. Compute a summary or a rescaling before the model, and pass it "
        "as a column through inputs=, or as a constant."
    )
