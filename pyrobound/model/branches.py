"""Every path through a model whose Python code looks at a value, as in `if x > 0` or `table[k]`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pyrobound.model.errors import Unreadable
from pyrobound.model.running import Run
from pyrobound.model.tape import Escape

# Each path costs a run of the model. This allows six independent tests.
MOST_PATHS = 64


def answers_of(run: Run) -> dict[int, Any]:
    """The answers that lead down this run's path."""
    return {escape.question: escape.answer for escape in run.escapes if escape.choices}


def explore(
    first: Run, again: Callable[[Mapping[int, Any]], Run], forks: Callable[[Run], Sequence[Escape]]
) -> list[Run]:
    """A run for each way in which the forks can go."""
    runs, waiting = [], [(first, dict[int, Any]())]
    tried = 1
    while waiting:
        run, fixed = waiting.pop()
        runs.append(run)
        for escape in forks(run):
            if escape.question in fixed:
                continue
            for choice in (choice for choice in escape.choices if choice != escape.answer):
                if (tried := tried + 1) > MOST_PATHS:
                    raise Unreadable(
                        f"Python code branches on the model's values ({escape.place}) in more than {MOST_PATHS} ways, "
                        "too many to follow. Replace `if` with torch.where, and index tensors instead of lists."
                    )
                answers = {**fixed, escape.question: choice}
                try:
                    waiting.append((again(answers), answers))
                except Unreadable:
                    raise
                except RuntimeError as error:
                    raise Unreadable(
                        f"The model fails when the test at {escape.place} gives {choice!r}, so the edges on that "
                        f"branch cannot be read: {error}\nFix the branch, or replace the test with torch.where."
                    ) from error
                except Exception:
                    # An assertion, or answers that contradict each other: no unit goes this way.
                    continue
            fixed = {**fixed, escape.question: escape.answer}
    return runs


def deciding(runs: Sequence[Run]) -> dict[str, set[int]]:
    """For each site, the questions whose answers change how it is computed."""
    paths = [(answers_of(run), {site.name: site.formula for site in run.sites}) for run in runs]
    pairs = [
        ({key for key in one.keys() & other.keys() if one[key] != other[key]}, first, second)
        for (one, first), (other, second) in itertools.combinations(paths, 2)
    ]
    found: dict[str, set[int]] = {}
    # Paths that differ in one answer come first, so that a question is blamed only when no other will do.
    for differing, first, second in sorted(pairs, key=lambda pair: len(pair[0])):
        for name in first.keys() | second.keys():
            if first.get(name) != second.get(name) and differing.isdisjoint(found.get(name, ())):
                found.setdefault(name, set()).update(differing)
    return found
