"""A time limit gives the answer of a random subsample. The clock here runs only as rows are read."""

import time

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from truth import BOW, ends, manski, trial

import pyrobound as pb
from pyrobound.data.studies import StudyColumns
from pyrobound.data.subsample import Subsamples
from pyrobound.deadline import OutOfTime, until
from pyrobound.simplex import Simplex

DATA, ACE = trial(40_000), pb.ace("x", "y")
START = 1e9


@pytest.fixture(autouse=True)
def sizes(monkeypatch):
    """Those that were read, each in a second for 5,000 rows."""
    found, read = [], StudyColumns.read

    def slowly(records, seed):
        found.append(round(sum(part.count.sum() for part in records.parts)))
        return read(records, seed)

    monkeypatch.setattr(StudyColumns, "read", slowly)
    monkeypatch.setattr(time, "time", lambda: START + sum(found) / 5000)
    return found


def drawn(frame, rows, seed=0, **options):
    names = [name for name in frame if name not in options.values()]
    return Subsamples(StudyColumns.of([pb.Study(frame, **options)], names, {}, {})).draw(rows, seed)[0].read(0)[0]


def test_a_short_limit_is_kept_and_gives_a_subsamples_answer_in_the_whole_range(sizes, tmp_path):
    result, whole = pb.bound(BOW, DATA, ACE, time_limit=2), manski(DATA.x, DATA.y, DATA.y.min(), DATA.y.max())
    assert time.time() <= START + 3
    assert (result.stopped, result.status, result.proven) == ("subsample", "searched", False)
    assert any(f"{size:,} of the 40,000 rows" in result.notes[0] for size in sizes)
    assert result.upper - result.lower == pytest.approx(np.ptp(DATA.y))
    assert result.confidence(0.999, "set").holds(pb.Interval(*whole))
    assert result.outer.holds(pb.Interval(*whole))
    assert result.verify()
    result.save(tmp_path / "effect.pbz")
    assert pb.load(tmp_path / "effect.pbz").stopped == "subsample"


@pytest.mark.parametrize("limit", [16.1, 1000])
def test_a_search_that_needs_under_half_the_limit_gives_the_numbers_of_all_the_rows(limit):
    result = pb.bound(BOW, DATA, ACE, time_limit=limit)
    assert (ends(result), result.stopped, result.notes) == (ends(pb.bound(BOW, DATA, ACE)), "converged", ())


def test_all_the_rows_are_given_up_when_the_time_is_over(sizes):
    result = pb.bound(BOW, DATA, ACE, time_limit=6)
    assert sizes[-1] == len(DATA)
    assert f"{sizes[-2]:,} of the" in result.notes[0]


def test_a_table_is_never_subsampled(sizes):
    assert pb.bound(BOW, DATA.assign(y=DATA.y > 0), ACE, time_limit=10).status == "sharp"
    assert sizes == [len(DATA)]


def test_a_ladders_entries_share_one_subsample():
    table = pb.ladder(BOW, DATA, ACE, [pb.Monotone("y", "x")], time_limit=2).to_frame()
    assert (set(table.stopped), table.upper.nunique()) == ({"subsample"}, 1)


def test_one_row_outside_a_range_refutes_it_though_it_is_not_drawn():
    with pytest.raises(pb.Refuted) as caught:
        pb.bound(BOW, DATA, ACE, assume=pb.Range("y", DATA.y.min(), DATA.y.nlargest(2).mean()), time_limit=2)
    assert caught.value.nearest.stopped == "subsample"


def test_a_column_that_small_subsamples_lack_is_no_fault():
    rare = DATA.assign(y=DATA.y.where(DATA.index < 3)).set_axis(DATA.index // 2)
    assert pb.bound(f"{BOW}; c -> x", rare, ACE, time_limit=100).stopped == "converged"


def test_a_fault_in_the_query_is_raised():
    with pytest.raises(ValueError, match="wage"):
        pb.bound(BOW, DATA, pb.ace("x", "wage"), time_limit=2)


def test_a_subsample_has_the_ranges_levels_and_kinds_of_all_the_rows():
    frame = DATA.assign(site=np.where(DATA.index == 7, "rare", "usual"), grade=DATA.index % 50)
    columns = drawn(frame, 500).columns
    assert (columns["y"].low, columns["y"].high) == (DATA.y.min(), DATA.y.max())
    assert (columns["site"].levels, columns["grade"].levels) == (("rare", "usual"), tuple(range(50)))


def test_clusters_are_drawn_whole():
    data = drawn(pd.DataFrame({"y": np.arange(4000.0), "school": np.arange(4000) // 10}), 500, cluster="school")
    assert set(np.unique(data.values["y"] // 10, return_counts=True)[1]) == {10}
    assert data.size == pytest.approx(50)


def test_subsamples_of_counts_and_weights_are_unbiased_and_as_noisy_as_their_size_says():
    rng = np.random.default_rng(0)
    y = rng.random(3000)
    frame = pd.DataFrame({"y": y, "n": rng.poisson(50 * y), "w": 1 + 3 * y})
    subsamples = Subsamples(StudyColumns.of([pb.Study(frame, counts="n", weights="w")], ["y"], {}, {}))
    found = [subsamples.draw(200, seed)[0].read(0)[0] for seed in range(200)]
    truth = np.average(y, weights=frame.n * frame.w)
    errors = [(at.weight @ at.values["y"] - truth) * at.size**0.5 / at.columns["y"].spread for at in found]
    assert (np.mean(errors), np.std(errors)) == (pytest.approx(0, abs=0.2), pytest.approx(1, abs=0.2))


def test_a_solve_ends_at_the_deadline():
    solver, rng = Simplex(), np.random.default_rng(0)
    solver.add_rows((matrix := rng.random((30, 200))).sum(1))
    solver.add_columns(rng.random(200), sparse.csc_array(matrix))
    with until(-1), pytest.raises(OutOfTime):
        solver.solve()
    assert matrix @ solver.solve()[0] == pytest.approx(matrix.sum(1))
