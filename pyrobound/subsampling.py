"""Within a time limit: ever larger subsamples, and then all the rows (Provost, Jensen and Oates, 1999).

Subsamples get the first half of the time, so that there is an answer. All the rows get the rest, unless the subsamples'
times show that this is out of reach. So a search that needs less than half of the limit uses all the rows.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from pyrobound.construction import Source
from pyrobound.deadline import OutOfTime, until
from pyrobound.parallel import Runner
from pyrobound.report.bounds import Bounds, Refuted

Posed = TypeVar("Posed")
Answers = list[Bounds | Refuted]

# The first subsample. With fewer rows a search is hardly faster.
FIRST_ROWS = 1000
# In fewer seconds than the first, not even that is searched. It may take the second, as there is no answer without it.
SHORTEST_LIMIT, FIRST_SECONDS = 1.0, 6.0
# Until there is an answer, the work may go on for this many times the limit.
OVERTIME = 1.2
# Further rows can cost this many times less than the subsamples' did, as the fits and the programme stop growing.
CHEAPER = 4.0
# Most of a small search's time does not grow with its rows. So four times as many are tried in twice the time.
GROWTH_POWER, MOST_GROWTH = 2, 4


@dataclass
class Subsampling:
    """The first searches choose the rows. Later ones, such as a sweep's halvings, use the same."""

    source: Source
    runner: Runner
    chosen: bool = False

    def solve(self, pose: Callable[[Source], Posed], solve: Callable[[Runner, Posed], Answers]) -> Answers:
        start, end, again, self.chosen = time.time(), self.runner.deadline, self.chosen, True
        if again or not SHORTEST_LIMIT <= end - start < math.inf or self.runner.engine == "paper":
            return solve(self.runner, pose(self.source))
        whole, half, overtime = self.source, (start + end) / 2, start + OVERTIME * (end - start)
        best: Answers | ValueError | None = None
        for source, deadline in _attempts(whole, max(half, min(start + FIRST_SECONDS, overtime)), half, end):
            runner = replace(self.runner)
            try:
                # An attempt that cannot improve on the answer in hand is not even wound up.
                with until(math.inf if best is None else deadline if _finished(best) else overtime):
                    posed = pose(source)
                    runner.deadline = deadline if source.subsampled else end
                    found: Answers | ValueError = solve(runner, posed)
            except (OutOfTime, KeyboardInterrupt) as stop:
                if isinstance(stop, OutOfTime):
                    continue
                if not isinstance(best, list):
                    raise
                runner.deadline = -math.inf
            except ValueError as fault:
                if not source.subsampled:
                    raise
                # Few rows can lack what the query asks about.
                best = best if isinstance(best, list) else fault
            else:
                if _finished(found) or not _finished(best):
                    best, self.source = found, source
            if runner.deadline == -math.inf:
                self.runner.deadline = -math.inf
                break
        if isinstance(best, ValueError):
            raise best
        assert best is not None
        return best


def _finished(answers: Answers | ValueError | None) -> bool:
    return isinstance(answers, list) and all(
        isinstance(each, Refuted) or each.status != "unconverged" for each in answers
    )


def _attempts(whole: Source, first: float, half: float, end: float) -> Iterator[tuple[Source, float]]:
    """The rows to try, each with its deadline. The time until the next is asked for is taken as that attempt's."""
    rows, deadline, seconds = FIRST_ROWS, first, dict[int, float]()
    while True:
        start = time.time()
        yield (source := whole.subsample(rows)), deadline
        if not source.subsampled:
            return
        seconds[rows] = spent = max((now := time.time()) - start, 1e-3)
        slope = min(((spent - at) / (rows - each) for each, at in seconds.items() if each < rows), default=0.0)
        surely = spent * source.length / rows < end - now
        perhaps = slope * (source.length - rows) / CHEAPER < end - now
        deadline = half if perhaps or now + spent < half else end
        if surely or (room := (deadline - now) / spent) < 1 or 2 * rows > source.length:
            yield from [(whole, end)] * (perhaps and now < end)
            return
        growth = min(max(room, min(room**GROWTH_POWER, MOST_GROWTH)), source.length / rows / 2)
        rows <<= max(int(math.log2(growth)), 1)  # few sizes, so that a second run is likely to pick the same
