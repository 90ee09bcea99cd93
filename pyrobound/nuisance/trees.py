"""Boosted trees for all folds side by side, grown for as long as the folds' held-out loss falls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyrobound.data import Floats, Ints
from pyrobound.deadline import check_deadline
from pyrobound.nuisance.lines import TrainingSet

# For each fold, the rows that its model is taught and those that are held out.
Splits = Sequence[tuple[Ints, Ints]]

# Coverage hardly depends on these, over a threefold range of each.
LEARNING_RATE, LEAF_PENALTY, FEWEST_LEAVES, MOST_LEAVES = 0.2, 15.0, 4, 24
# Growth stops after this many trees, or after so many that did not help.
MOST_TREES, PATIENCE = 150, 6
# The edges of a number's bins come from this many rows, which is over a hundred to a bin.
BINNED_ROWS = 2**15
# One thread and fixed seeds give every machine the same trees.
FIXED = {"num_threads": 1, "deterministic": True, "force_col_wise": True, "seed": 0, "verbosity": -1}


@dataclass(frozen=True, eq=False)
class Trees:
    """What the trees add to an index."""

    booster: Any
    count: int
    columns: Ints

    def __call__(self, numbers: Floats) -> Floats:
        if not self.count:
            return np.zeros(numbers.shape[1])
        return self.booster.predict(numbers[self.columns].T, num_iteration=self.count, raw_score=True, num_threads=1)

    def gains(self, width: int) -> Floats:
        """How much each number lowered the training loss."""
        found = self.booster.feature_importance("gain", self.count) if self.count else np.zeros(len(self.columns))
        return np.bincount(self.columns, found, width)


def fit_trees(whole: TrainingSet, splits: Splits, starts: Sequence[Floats], columns: Ints) -> list[Trees]:
    """Each fold has its own index at every row for the trees to start from. They see only these columns."""
    import lightgbm  # tables need no trees, and should not wait for it

    rows = float(whole.weight.sum()) * len(splits[0][0]) / len(whole.weight)
    leaf = max(1, round(np.clip(rows**0.5 / 3, 5, 100) / whole.weight.mean()))
    options = FIXED | {
        "objective": "binary" if whole.binary else "l2",
        "learning_rate": LEARNING_RATE,
        "num_leaves": int(np.clip(rows**0.5 / 7, FEWEST_LEAVES, MOST_LEAVES)),
        "min_data_in_leaf": leaf,
        "lambda_l2": LEAF_PENALTY,
        "max_bin": 63 if len(columns) > 6 else 255,
        "min_data_in_bin": 1,
        "bin_construct_sample_cnt": BINNED_ROWS,
        "feature_pre_filter": False,
    }
    table = np.ascontiguousarray(whole.features.numbers[columns].T)
    binned, boosters = lightgbm.Dataset(table, whole.target, weight=whole.weight, params=options).construct(), []
    for split, start in zip(splits, starts, strict=True):
        parts = (each if len(each) else split[0][:1] for each in split)  # a fold may be empty
        taught, held = (binned.subset(each.tolist()).construct().set_init_score(start[each]) for each in parts)
        boosters.append(lightgbm.Booster(options, taught).add_valid(held, "held out"))
    shares = [whole.weight[held].sum() for _, held in splits]
    losses: list[float] = []
    while len(losses) <= min(MOST_TREES, int(np.argmin(losses or [0])) + PATIENCE):
        check_deadline()
        for booster in boosters if losses else ():
            booster.update()
        losses.append(float(np.dot(shares, [booster.eval_valid()[0][2] for booster in boosters])))
    return [Trees(booster.free_dataset(), int(np.argmin(losses)), columns) for booster in boosters]
