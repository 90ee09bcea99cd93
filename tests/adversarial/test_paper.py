import math

import numpy as np
import pandas as pd
import pyro
import pytest
import torch

from pyrobound.adversarial.paper import PUBLISHED, PaperGame, PaperSearch, Schedule
from pyrobound.assumptions import Linear
from pyrobound.construction import Source
from pyrobound.neural.loop import TrainingLoop, clipped_sum
from pyrobound.query.shorthands import ace

BOW = "x -> y; x <-> y"
CELLS = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [400, 100, 150, 350]})
# Manski's ends: the share of units that a treatment may have harmed, and the share that it may have helped.
MANSKI = (-(100 + 150) / 1000, (400 + 350) / 1000)
TINY = Schedule(settling=1, iterates=3, rounds=6, updates=2, batch=64, units=256)


def bow(text=BOW, frame=CELLS, seed=0):
    return Source(text, frame, sharing="component", counts="n", seed=seed).pose(ace("x", "y"))


def finish(search):
    while not search.step().done:
        pass
    return search.solution("finished")


def simulated_effect(witness):
    treated, control = (witness.sample(100_000, do={"x": dose}).y.mean() for dose in (1, 0))
    return treated - control


def distances(monkeypatch, distance):
    monkeypatch.setattr(PaperGame, "distance", lambda *_: torch.full((2,), distance))


@pytest.fixture(scope="module")
def trained():
    return finish(PaperSearch(bow(), Schedule(settling=60, iterates=20, rounds=150, batch=256, units=2048)))


@pytest.fixture
def all_feasible(monkeypatch):
    distances(monkeypatch, 0.0)


def test_the_interval_of_a_confounded_pair_is_roughly_manskis(trained):
    assert trained.answer == pytest.approx(MANSKI, abs=0.2)


def test_the_witnesses_roughly_reproduce_the_table(trained):
    for end in ("lower", "upper"):
        shares = trained.witness(end).sample(20_000).value_counts(normalize=True).sort_index()
        np.testing.assert_allclose(shares, CELLS.n / 1000, atol=0.15)


def test_the_witnesses_attain_the_inner_interval(trained):
    effects = [simulated_effect(trained.witness(end)) for end in ("lower", "upper")]
    assert effects == pytest.approx(trained.inner, abs=0.01)


def test_the_intervals_are_nested(trained):
    ends = [trained.outer.lower, trained.answer.lower, *trained.inner, trained.answer.upper, trained.outer.upper]
    assert ends == sorted(ends)
    assert trained.outer.hull(MANSKI) == pytest.approx(trained.outer)


def test_the_result_says_that_it_has_no_guarantee(trained):
    assert (trained.status, trained.stopped) == ("unchecked", "finished")
    assert "no guarantee" in trained.notes[0]


def test_a_linear_model_with_an_instrument_gives_about_the_ratio_of_covariances():
    z, hidden, noise = np.random.default_rng(0).normal(size=(3, 5000))
    frame = pd.DataFrame({"z": z, "x": z + hidden, "y": z + 3 * hidden + 0.3 * noise})
    ratio, regression = frame.cov().y / frame.cov().x, frame.cov().x.y / frame.x.var()
    problem = Source("z -> x -> y; x <-> y", frame, sharing="component").pose(ace("x", "y", 1, 0), Linear("y"))
    solution = finish(PaperSearch(problem, Schedule(settling=60, iterates=20, rounds=150, batch=256, units=2048)))
    assert abs(regression - ratio.z) > 0.9
    assert solution.answer == pytest.approx((ratio.z, ratio.z), abs=0.3)
    assert solution.outer == (-math.inf, math.inf)


@pytest.mark.usefixtures("all_feasible")
def test_an_end_is_the_mean_of_its_iterates_moved_out_by_their_deviation(monkeypatch):
    effects, search = iter([[-0.9, 0.6], [-0.5, 0.9], [-0.7, 0.9]]), PaperSearch(bow(), TINY)
    monkeypatch.setattr(TrainingLoop, "update", lambda _: None)
    monkeypatch.setattr(TrainingLoop, "play", lambda *_, **__: (torch.tensor(next(effects)), torch.zeros(2)))
    while not (progress := search.step()).done:
        pass
    assert progress.interval == pytest.approx((-0.7 - math.sqrt(0.08 / 3), 0.8 + math.sqrt(0.02)))


@pytest.mark.parametrize(("distance", "rises"), [(0.002, True), (0.0005, False)])
def test_the_multiplier_rises_only_while_the_distance_exceeds_the_slack(monkeypatch, distance, rises):
    distances(monkeypatch, distance)
    loop = TrainingLoop(PaperGame(bow(), TINY), PUBLISHED)
    loop.update()
    assert (loop.multiplier > PUBLISHED.multiplier).tolist() == [rises] * 2


def test_clipping_never_lengthens_the_querys_gradient_at_any_end():
    fit, query = (
        torch.tensor([[3.0, 4.0], [3.0, 4.0], [0.0, 0.0]]),
        torch.tensor([[0.0, 100.0], [0.0, 1.0], [0.0, 0.0]]),
    )
    np.testing.assert_allclose(clipped_sum([fit], [query], 0.1)[0], [[3, 4.5], [3, 4.1], [0, 0]])


def test_before_any_step_the_answer_is_manskis():
    solution = PaperSearch(bow()).solution("time limit")
    assert solution.answer == solution.outer == pytest.approx(MANSKI)
    assert simulated_effect(solution.witness("upper")) == pytest.approx(solution.inner.upper, abs=0.01)


def test_a_search_that_never_fits_ends_with_manskis_interval_and_says_so(monkeypatch):
    distances(monkeypatch, 1.0)
    solution = finish(PaperSearch(bow(), TINY))
    assert solution.answer == pytest.approx(MANSKI)
    assert sum("no feasible iterate" in note for note in solution.notes) == 2


@pytest.mark.usefixtures("all_feasible")
def test_an_interrupt_in_mid_step_keeps_the_answer_so_far(monkeypatch):
    search = PaperSearch(bow(), TINY)
    for _ in range(2):
        search.step()
    before = search.solution("early")

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(torch.autograd, "grad", interrupt)
    with pytest.raises(KeyboardInterrupt):
        search.step()
    monkeypatch.undo()
    after = search.solution("interrupted")
    assert (after.answer, after.inner) == (before.answer, before.inner)
    assert "1 of 3 feasible iterates" in after.notes[1]


def test_later_steps_do_not_change_a_witness():
    search = PaperSearch(bow(), TINY)
    witness = search.solution("early").witness("lower")
    before = witness.sample(2000)
    finish(search)
    assert witness.sample(2000).equals(before)


def test_the_seed_decides_the_answer_even_without_gradients():
    with torch.no_grad():
        first = finish(PaperSearch(bow(seed=1), TINY))
    again, other = (finish(PaperSearch(bow(seed=seed), TINY)) for seed in (1, 2))
    assert (first.answer, first.inner) == (again.answer, again.inner)
    assert first.inner != other.inner


def test_a_search_leaves_the_random_state_and_the_param_store_alone():
    state, names = torch.get_rng_state(), set(pyro.get_param_store())
    finish(PaperSearch(bow(), TINY))
    assert torch.equal(torch.get_rng_state(), state)
    assert set(pyro.get_param_store()) == names


@pytest.mark.usefixtures("all_feasible")
def test_a_treatment_with_no_path_to_the_outcome_has_no_effect():
    assert finish(PaperSearch(bow("x <-> y"), TINY)).answer == (0, 0)


@pytest.mark.parametrize(("text", "identified"), [("x -> y", True), (BOW, False)])
def test_an_effect_is_identified_only_without_confounding(text, identified):
    assert PaperSearch(bow(text)).solution("early").identified == identified


def test_missing_outcomes_are_refused_with_the_engine_to_use():
    with pytest.raises(ValueError, match=r"missing in 15\.00%.*engine='auto'"):
        PaperSearch(bow(frame=CELLS.assign(y=[0, 1, np.nan, 1])))


def test_a_schedule_with_empty_batches_is_refused():
    with pytest.raises(ValueError, match="batch=0"):
        Schedule(batch=0)
