"""The constructs that would hide an edge, each with its fix."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pyrobound.model import operations
from pyrobound.model.branches import answers_of
from pyrobound.model.errors import Unreadable, interference, stray
from pyrobound.model.flow import Flow, Flows
from pyrobound.model.names import listed
from pyrobound.model.running import Run, Site
from pyrobound.model.tape import Escape

# A scalar that appears from nowhere in each run may be a hidden function of a coin, which two runs can share.
MOST_REPEATS = 20
_SPELLINGS = {
    "__bool__": "`if`",
    "__float__": "float() or a math function",
    "__int__": "int()",
    "__index__": "indexing a list",
    "__array__": "a numpy function",
}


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
        # A step that decided a branch may be of another run.
        mixed = flows.into(flow.pooled) if flow.pooled and flow.pooled in flows.times else flow
        raise interference(name, mixed.sites | mixed.columns | mixed.gaps, how)


def forks(flows: Flows) -> list[Escape]:
    """The escapes whose every answer can be tried. Any other that could carry a cause is refused."""
    found = []
    names, times = [site.name for site in flows.run.sites], [flows.times[site.step] for site in flows.run.sites]
    for escape in flows.run.escapes:
        flow, place = flows.into(escape.step), bisect.bisect_left(times, escape.time)
        later = names[place : place + 1]
        if flow.stray and later:
            raise stray(flows.rows.variable(later[0]), f"a tensor ({escape.place})")
        # A pyro.param is a constant of the run, unlike a parameter that is drawn.
        drawn = [
            flows.noises.get(each) or flows.sites[each].name
            for each in flow.shared
            if each in flows.noises or flows.sites[each].kind != "param"
        ]
        causes = {*flow.sites, *flow.columns, *flow.gaps, *drawn}
        if causes and escape.choices:
            found.append(escape)
        elif causes and later and not _is_size(escape, flow):
            how = _SPELLINGS.get(escape.operation, f".{escape.operation}()")
            raise Unreadable(
                f"The value of {listed(causes)} leaves torch through {how} ({escape.place}), so there is no telling "
                f"whether {flows.rows.variable(later[0])!r} or a later site depends on it. Keep it a tensor: use torch "
                "functions instead of math or numpy, torch.where instead of `if`, and index tensors, not lists."
            )
    return found


def _is_size(escape: Escape, flow: Flow) -> bool:
    """Whether the value may be a size that the inputs set, as in `int(group.max()) + 1`."""
    return bool(flow.pooled) and not flow.sites and type(escape.answer) is int


def check_sizes(flows: Flows, again: Callable[[Mapping[int, Any]], Run]) -> None:
    """Refuse a whole number that sums up the inputs, unless it only sets shapes and priors."""
    for escape in {each.question: each for each in flows.run.escapes if not each.choices}.values():
        flow = flows.into(escape.step)
        # The greatest code is the number of levels, which a model may also divide by.
        if _is_size(escape, flow) and flow.pooled and flow.pooled.operation != "max":
            try:
                other = again({**answers_of(flows.run), escape.question: escape.answer + 1})
            except Exception:
                continue  # It is a size, and nothing else fits it.
            for site in _changed(flows.run, other):
                if site.step in flows.variables and (site.given or flows.rows.size in site.step.tensor.shape):
                    raise interference(flows.rows.variable(site.name), flow.columns | flow.gaps, escape.place)


def check_loops(flows: Flows) -> None:
    """Refuse a loop whose rows differ in the plain numbers that they use, which must come from a list or an array."""
    first: dict[str, set[int]] = {}
    for site in flows.run.sites:
        if site.name in flows.rows.looped and not flows.into(*site.reads).picks - {flows.rows.looped[site.name][1]}:
            variable, constants = flows.rows.variable(site.name), _constants(site, flows)
            if first.setdefault(variable, constants) != constants:
                raise stray(variable, f"a number ({site.step.place})")


def _constants(site: Site, flows: Flows) -> set[int]:
    found, waiting, seen = set(), list(site.reads), set()
    while waiting:
        step = waiting.pop()
        if step in seen or flows.into(step).lengths:
            continue
        seen.add(step)
        waiting += step.parents
        if step.operation == "outside" and not step.tensor.dim():
            found.add(step.formula)
        elif step.call and step.operation not in ("__getitem__", "select"):
            numbers = [each for each in step.call.args if not isinstance(each, torch.Tensor)]
            found.update(map(operations.digest, numbers))
    return found


def _changed(first: Run, second: Run) -> list[Site]:
    formulas = {site.name: site.formula for site in second.sites}
    return [site for site in first.sites if formulas.get(site.name) != site.formula]


def check_repeatable(first: Run, again: Callable[[Mapping[int, Any], int], Run]) -> None:
    """Refuse a site that runs with other draws, down the same path, compute differently."""
    constants = {id(step.tensor) for step in first.steps if step.operation == "outside"}
    for seed in range(1, MOST_REPEATS + 1):
        try:
            second = again(answers_of(first), seed)
        except Unreadable:
            raise
        except Exception:
            continue  # The model cannot take these draws, as when a matrix comes out singular.
        if seed == 1 and _changed(first, second):
            # The first run may have filled a cache.
            first = second
            continue
        for site in _changed(first, second):
            raise Unreadable(
                f"The site {site.name!r} ({site.step.place}) changes from run to run in a way that cannot be followed: "
                "through compiled code, a random generator of its own, or state kept between calls. Compute it with "
                "plain torch functions, and draw all randomness with pyro.sample."
            )
        scalars = [step.tensor for step in second.steps if step.operation == "outside" and not step.tensor.dim()]
        if constants.issuperset(map(id, scalars)):
            return
