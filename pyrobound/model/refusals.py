"""The constructs that would hide an edge, each with its fix."""

from __future__ import annotations

import functools
from typing import Any

import torch
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.do_messenger import DoMessenger

from pyrobound.model.flow import Flow, Flows
from pyrobound.model.names import listed
from pyrobound.model.running import Run, Site, Unreadable
from pyrobound.model.tape import Escape

_SPELLINGS = {
    "__bool__": "`if`",
    "__float__": "float() or a math function",
    "__int__": "int()",
    "__index__": "indexing a list",
    "__array__": "a numpy function",
}


def refuse_wrapped(model: Any) -> None:
    """Refuse a model inside `poutine.do` or `poutine.condition`, however deep."""
    while isinstance(model, functools.partial):
        for handler in model.args:
            if isinstance(handler, DoMessenger | ConditionMessenger):
                raise wrapped(handler)
        model = next((each for each in model.args if callable(each) and hasattr(each, "__name__")), model.func)


def wrapped(handler: DoMessenger | ConditionMessenger) -> Unreadable:
    """The error for a handler that already answers a query."""
    names = list(getattr(handler.data, "nodes", handler.data))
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


def check_site(site: Site, flow: Flow, flows: Flows) -> None:
    """Refuse a per-row site that reads what no graph can hold."""
    name, row = flows.rows.looped.get(site.name, (site.name, None))
    if site.kind == "factor":
        raise Unreadable(
            f"The pyro.factor {name!r} weights each row, which can tie its variables together in any way. Write it as "
            "pyro.sample(..., obs=), or remove it and say which rows were recorded with the Selected assumption."
        )
    if flow.stray:
        raise stray(name, f"a tensor of shape {tuple(flow.stray.tensor.shape)} ({flow.stray.place or site.step.place})")
    if flow.pooled or flow.picks - {row}:
        how = f"{flow.pooled.operation.strip('_')} at {flow.pooled.place}" if flow.pooled else site.step.place
        raise Unreadable(
            f"The site {name!r} depends on other rows' values of {listed(flow.sites | flow.columns)} ({how}). That is "
            "interference, and the bounds need each row to be a unit of its own. Compute a summary or a rescaling "
            "before the model, and pass it as a column through inputs=, or as a constant."
        )


def stray(name: str, what: str) -> Unreadable:
    """The error for per-row values that came from a closure, a global or a buffer."""
    return Unreadable(
        f"The site {name!r} uses {what}, which has a value for each row but comes from no site or column. Make it an "
        "argument of the model, and name its column in inputs=."
    )


def forks(flows: Flows) -> list[Escape]:
    """The escapes whose every answer can be tried. Any other that could carry a cause is refused."""
    found = []
    for escape in flows.run.escapes:
        flow, tensor = flows.into(escape.step), escape.step.tensor
        later = [site for site in flows.run.sites if flows.times[site.step] >= escape.time]
        if flow.stray and later:
            raise stray(flows.rows.variable(later[0].name), f"a tensor ({escape.place})")
        if not (flow.per_row or flow.shared) or (not later and not escape.choices) or _describes_data(escape, flow):
            continue
        if escape.choices:
            found.append(escape)
        elif flow.per_row or tensor.numel() > 1:
            causes = flow.sites | flow.columns or {flows.sites[s].name for s in flow.shared if s in flows.sites}
            how = _SPELLINGS.get(escape.operation, f".{escape.operation}()")
            raise Unreadable(
                f"The value of {listed(causes)} leaves torch through {how} ({escape.place}), so there is no telling "
                f"whether {flows.rows.variable(later[0].name)!r} or a later site depends on it. Keep it a tensor: use "
                "torch functions instead of math or numpy, torch.where instead of `if`, and index tensors, not lists."
            )
    return found


def _describes_data(escape: Escape, flow: Flow) -> bool:
    """Whether the value is a size or a check of the inputs, as in `int(group.max()) + 1`."""
    if flow.sites or flow.shared or not flow.pooled or escape.step.tensor.numel() != 1:
        return False
    return escape.operation in ("__bool__", "__int__") or not torch.is_floating_point(escape.step.tensor)


def check_repeatable(first: Run, second: Run) -> None:
    """Refuse a site that two runs, down one path, computed differently."""
    formulas = {site.name: site.formula for site in second.sites}
    for site in first.sites:
        if formulas.get(site.name) != site.formula:
            raise Unreadable(
                f"The site {site.name!r} ({site.step.place}) changes from run to run in a way that cannot be followed: "
                "through compiled code, a random generator of its own, or state kept between calls. Compute it with "
                "plain torch functions, and draw all randomness with pyro.sample."
            )
