"""The errors that more than one stage of reading can raise."""

from __future__ import annotations

from collections.abc import Iterable

from pyrobound.model.names import listed


class Unreadable(ValueError):
    """The model runs, but its causal graph cannot be read from it."""


class TooFewRows(Exception):
    """The model draws minibatches of `batch` rows, and was given fewer."""

    def __init__(self, plate: str, batch: int) -> None:
        super().__init__(f"The plate {plate!r} has a subsample_size of {batch}, which is more than its size.")
        self.batch = batch


class ModelFailed(ValueError):
    """The model raised the error that caused this one."""

    def __init__(self, error: BaseException, circumstance: str) -> None:
        super().__init__(f"The model raised {type(error).__name__}: {error}\n{circumstance}")


def overridden(name: str | None, place: str, how: str) -> Unreadable:
    """The error for a site, or a value with no name, that a handler keeps from the reader or from the model."""
    return Unreadable(
        f"A handler {how} {f'the site {name!r}' if name else 'a value'} ({place}), so its edges cannot be read. Pass "
        "the model that made the data, without that handler. Put an intervention in the query, as "
        f"pb.E(pb.Var('outcome').do({{{name or 'treatment'!r}: value}}))."
    )


def untraced(name: str, causes: Iterable[str], place: str) -> Unreadable:
    """The error for an edge that only running the model shows."""
    return Unreadable(
        f"The site {name!r} ({place}) changes with {listed(causes)}, though no torch call joins them: the value passes "
        "through text, a length, a test of all the rows, or code outside torch. Compute the site from each row's own "
        "values with torch functions, or write the graph as text."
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
        f"The site {name!r} depends on other rows' values of {listed(causes)} ({how}). That is interference between "
        "units, which the bounds do not allow. Compute a summary or a rescaling before the model, and pass it as a "
        "column through inputs=, or as a constant."
    )
