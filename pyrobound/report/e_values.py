"""VanderWeele and Ding's (2017) E-value: for a risk ratio R above one, R + sqrt(R (R - 1))."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from numbers import Real
from typing import Any


def e_value(ratio: Any, threshold: float = 1.0) -> float:
    """The E-value: the risk ratio with both treatment and outcome that a confounder needs to explain `ratio` away.

    `ratio` is a risk ratio, an interval for one such as `result.confidence()`, or a result. `threshold` is the value to
    reach. An interval's nearer limit is used, and one that includes it gives 1.

    >>> round(e_value(10.73), 2), round(e_value((8.02, 14.36)), 2), e_value((0.9, 1.4))
    (20.95, 15.52, 1.0)
    """
    if isinstance(query := getattr(ratio, "query", None), str) and not re.search(r"\]\)* / \(*E\[", query):
        raise ValueError(f"{query} is not a risk ratio. Give the result for P(y.do(x=1) == 1) / P(y.do(x=0) == 1).")
    pair = (ratio.lower, ratio.upper) if hasattr(ratio, "upper") else ratio
    ends: list[Any] = list(pair) if isinstance(pair, Iterable) else [pair, pair]
    if len(ends) != 2 or not all(isinstance(end, Real) for end in ends) or not 0 <= ends[0] <= ends[1]:
        raise ValueError(
            f"{ratio!r} is not a risk ratio or an interval for one. Give a number of zero or more, a pair with the "
            "lower limit first, or the result for P(y.do(x=1) == 1) / P(y.do(x=0) == 1)."
        )
    if not (isinstance(threshold, Real) and 0 < threshold < math.inf):
        raise ValueError(f"threshold={threshold!r} is not a risk ratio. Give one above zero; no effect is 1.")
    apart = max(ends[0] / threshold, threshold / ends[1] if ends[1] else math.inf, 1.0)
    return float(apart + math.sqrt(apart * (apart - 1)))
