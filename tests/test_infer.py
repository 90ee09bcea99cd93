import pytest
from truth import INSTRUMENT, ends, manski, trial

import pyrobound as pb
from pyrobound.simplex import Simplex

DATA, ACE = trial(), pb.ace("x", "y")
WIDEST = manski(DATA.x, DATA.y, DATA.y.min(), DATA.y.max())


def test_stepping_gives_what_bound_gives_and_a_valid_answer_on_the_way():
    search = pb.infer.AdversarialBound(INSTRUMENT, DATA, ACE)
    search.step()
    early = search.result()
    assert (ends(early), early.status) == (pytest.approx(WIDEST), "unconverged")
    while not search.step().done:
        pass
    assert ends(search.result()) == ends(pb.bound(INSTRUMENT, DATA, ACE)) != ends(early)


def test_the_time_limit_keeps_a_valid_answer():
    result = pb.bound(INSTRUMENT, DATA, ACE, time_limit=0)
    assert (ends(result), result.stopped, result.proven) == (pytest.approx(WIDEST), "time limit", True)


def test_ctrl_c_within_a_step_keeps_a_valid_answer(monkeypatch):
    def interrupt(solver):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(Simplex, "solve", interrupt)
    result = pb.bound(INSTRUMENT, DATA, ACE)
    assert (ends(result), result.stopped, result.status) == (pytest.approx(WIDEST), "interrupted", "unconverged")
    assert len(result.witness("lower").sample(3)) == 3


def test_progress_is_shown_on_request_and_not_in_a_log(capsys):
    pb.bound(INSTRUMENT, DATA, ACE)
    assert capsys.readouterr() == ("", "")
    pb.bound(INSTRUMENT, DATA, ACE, progress=True)
    assert "pyrobound: step" in capsys.readouterr().err
