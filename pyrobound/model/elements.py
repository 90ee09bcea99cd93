"""What reaches some of a tensor's elements, such as one column of a joint distribution's location."""

from __future__ import annotations

from typing import Any

import torch

from pyrobound.model import operations
from pyrobound.model.flow import Flow, Flows, merged
from pyrobound.model.tape import TapedTensor


def into_component(flows: Flows, step: TapedTensor, component: int) -> Flow:
    """What reaches `step[..., component]`. A call that is not known to keep elements apart passes on all it reads."""
    wanted = torch.zeros(step.tensor.shape, dtype=torch.bool)
    wanted[..., component] = True
    # Latest first, so that a step is visited once, with the elements that any of its readers wants.
    waiting, found = {step: wanted}, []
    while waiting:
        step = max(waiting, key=flows.times.__getitem__)
        wanted = waiting.pop(step)
        if not wanted.any():
            continue
        if step.operation == "input" and step.cells is not None:
            found.append(Flow(columns=frozenset(flows.run.columns[cell] for cell in step.cells[wanted].tolist())))
        elif (sources := _sources(flows, step, wanted)) is None:
            found.append(flows.into(step))
        else:
            for parent, mask in sources:
                waiting[parent] = waiting.get(parent, mask) | mask
    return merged(found)


def _sources(flows: Flows, step: TapedTensor, wanted: torch.Tensor) -> list[tuple[TapedTensor, torch.Tensor]] | None:
    """The elements of each parent that the wanted ones were computed from."""
    name, site = step.operation, flows.sites.get(step)
    if any(each.name in flows.columns for each in flows.recorded.get(step, ())) or flows.into(step).gaps:
        return None
    if site and site.kind == "deterministic" and site.given and site.name not in flows.columns:
        return [(site.given, wanted)]
    try:
        if name in operations.ELEMENTWISE - {"alias", "squeeze", "unsqueeze", "tensor", "as_tensor"} | {"where"}:
            return [(parent, wanted.long().sum_to_size(parent.tensor.shape) > 0) for parent in step.parents]
        if step.call and name in {*operations.MOVES, *operations.JOINS, "__setitem__"}:
            return _copied(step, wanted)
    except (RuntimeError, TypeError, IndexError):
        pass  # The call takes no labels in place of its values, or does not broadcast.
    return None


def _copied(step: TapedTensor, wanted: torch.Tensor) -> list[tuple[TapedTensor, torch.Tensor]] | None:
    """Make the call again on tensors that number their elements."""
    assert step.call is not None
    call, name, labels = step.call, step.operation, list[torch.Tensor]()

    def labelled(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [*map(labelled, value)]
        if not isinstance(value, torch.Tensor):
            return -1
        start = sum(each.numel() for each in labels)
        labels.append(torch.arange(start, start + value.numel()).reshape(value.shape))
        return labels[-1].clone()

    copied = (0, 2) if name == "__setitem__" else (0,)
    args = [labelled(value) if place in copied else value for place, value in enumerate(call.args)]
    if len(labels) != len(step.parents) or "out" in call.kwargs:
        return None  # An index is a tensor, and a cause too.
    result = call.function(*args, **call.kwargs)
    result = args[0] if name == "__setitem__" else result[step.output] if name in operations.SPLITS else result
    return [(parent, torch.isin(each, result[wanted])) for parent, each in zip(step.parents, labels, strict=True)]
