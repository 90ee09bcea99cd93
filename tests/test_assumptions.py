import numpy as np
import pandas as pd
import pytest
import torch
from questions import check
from truth import BOW, INSTRUMENT, ends, table, trial

import pyrobound as pb
from pyrobound.compiler.model import replay

X, Y = pb.Var("x"), pb.Var("y")
ACE, PAIR = pb.ace("x", "y"), table([[300, 200], [100, 400]], "xy")
# McDonald, Hui and Tierney's flu trial, as Hirano et al. (2000) give it.
FLU = table(np.reshape([(99, 1027, 30, 233), (84, 935, 31, 422)], (2, 2, 2)))
DEFIERS, HARMED = pb.P(X.do(z=1) < X.do(z=0)), pb.P(Y.do(x=1) < Y.do(x=0))
SELECTION = [pb.E(Y.do(x=dose), given=X == 1) >= pb.E(Y.do(x=dose), given=X == 0) for dose in (0, 1)]


def responses(witness, variable, parent, doses):
    latents = witness.draw_latents(4096, 0)
    with torch.no_grad():
        return np.array([replay(witness, latents, {parent: dose})[variable].numpy() for dose in doses])


@pytest.mark.parametrize("seed", [0, 2, 4, 5, 6, 7, 8, 9, 11, 12, 13, 14, 15, 17, 18, 19, 203, 531])
def test_a_true_assumption_or_study_keeps_the_truth_and_never_widens(seed):
    assert check(seed)[2] == []


@pytest.mark.parametrize(
    ("assume", "bounds"),
    [
        ([pb.Monotone("y", "x")], (0, 0.7)),
        ([HARMED <= 0], (0, 0.7)),
        ([HARMED <= 0.1], (-0.1, 0.7)),
        ([pb.Monotone("y", "x", increasing=False)], (-0.3, 0)),
        ([pb.Lipschitz("y", "x", 0.5)], (0, 0)),
        ([pb.Lipschitz("y", "x", 0.5), pb.Range("y", 0, 1)], (-0.15, 0.35)),
        (SELECTION, (-0.3, 0.4)),
        ([pb.E(Y.do(x=1)) / pb.E(Y.do(x=0)) <= 2], (-0.3, 0.45)),
        ([1 / pb.E(Y.do(x=0)) <= 2], (-0.3, 0.4)),
        ([*SELECTION, pb.Monotone("y", "x")], (0, 0.4)),
        ([pb.E(Y.do(x=0)) == 0.5], (-0.1, 0.4)),
        ([pb.Sensitivity("x", 2), pb.Monotone("y", "x")], (0.15, 0.55)),
        ([pb.Sensitivity("x", 9), pb.Monotone("y", "x")], (0, 0.7 - 0.3 / 9)),
    ],
    ids=str,
)
def test_each_assumption_gives_its_closed_form(assume, bounds):
    result = pb.bound(BOW, PAIR, ACE, assume=assume, counts="n")
    assert (ends(result), result.outer) == (pytest.approx(bounds, abs=1e-6),) * 2
    assert result.verify()


@pytest.mark.parametrize("claim", [pb.Monotone("x", "z"), DEFIERS <= 0], ids=str)
def test_the_flu_trial_slightly_breaks_no_defiers_and_says_so(claim):
    result = pb.bound(INSTRUMENT, FLU, ACE, assume=claim, counts="n")
    assert ends(result) == pytest.approx((-0.6420, 0.2390), abs=0.01)
    assert any(repr(claim) in note and "within what sampling error explains" in note for note in result.notes)
    for end in ("lower", "upper"):
        assert (np.diff(responses(result.witness(end), "x", "z", [0, 1]), axis=0) >= 0).all()


def test_an_identified_effect_of_the_wrong_sign_refutes_monotonicity():
    assert ends(pb.bound("x -> y", PAIR, ACE, assume=pb.Monotone("y", "x"), counts="n")) == pytest.approx([0.4, 0.4])
    with pytest.raises(pb.Refuted, match="Monotone") as caught:
        pb.bound("x -> y", PAIR, ACE, assume=pb.Monotone("y", "x", False), counts="n")
    assert ends(caught.value.nearest) == pytest.approx([0, 0], abs=1e-6)


def test_witnesses_obey_shapes_at_doses_that_the_query_never_names():
    data = trial().assign(x=lambda frame: frame.x + frame.c)
    shapes = [pb.Monotone("y", "x"), pb.Lipschitz("y", "x", 1.5)]
    result, doses = pb.bound(BOW, data, pb.ace("x", "y", 1, -1), assume=shapes), np.linspace(-3, 3, 25)
    assert (ends(result), result.status) == (pytest.approx([0, 3], abs=0.01), "sharp")
    for end in ("lower", "upper"):
        slopes = np.diff(responses(result.witness(end), "y", "x", doses), axis=0) / 0.25
        assert -1e-9 <= slopes.min() <= slopes.max() <= 1.5 + 1e-9
    assert result.verify()


def test_monotonicity_and_an_instrument_together_beat_each_alone_on_a_continuous_outcome():
    data, shape = trial(5000), pb.Monotone("y", "x")
    both, *alone = (
        pb.bound(graph, data, ACE, assume=claims)
        for graph, claims in [(INSTRUMENT, shape), (INSTRUMENT, []), (BOW, shape)]
    )
    assert (
        max(each.lower for each in alone) + 0.3
        < both.lower
        < 1
        < both.upper
        <= min(each.upper for each in alone) + 1e-3
    )


@pytest.mark.parametrize(
    ("assume", "message"),
    [
        ([pb.Range("y", 0, 1), pb.Range("y", 2, 3)], r"low=0.*and Range.*low=2.*contradict"),
        (
            [pb.P(X) <= 0.9, pb.Monotone("y", "x"), HARMED >= 0.1],
            r"can satisfy Monotone\(.*\) and E\[y\(x=1\) < y\(x=0\)\] >= 0.1\.",
        ),
        ([ACE >= 0.2, HARMED <= 0.5, ACE <= 0.1], r"can satisfy [^<]*>= 0.2 and [^<]*<= 0.1\."),
        ([pb.Monotone("x", "y")], "not one of its parents"),
        ([pb.Keep("y")], "needs a Pyro model"),
    ],
)
def test_assumptions_that_cannot_hold_are_an_error_that_names_them(assume, message):
    with pytest.raises(ValueError, match=message):
        pb.bound(BOW, PAIR, ACE, assume=assume, counts="n")


def test_a_chained_comparison_of_queries_cannot_lose_a_side():
    with pytest.raises(TypeError, match="neither true nor false"):
        pb.bound(BOW, pd.DataFrame(), ACE, assume=[0 <= ACE <= 1])


@pytest.mark.parametrize(
    "build",
    [
        lambda: pb.Lipschitz("y", "x", -1),
        lambda: pb.Sensitivity("x", 0.5),
        lambda: pb.Mismeasured("x", 5),
        lambda: pb.Selected(share=(0.9, 0.1)),
    ],
)
def test_a_number_that_means_nothing_is_refused(build):
    with pytest.raises(ValueError, match="needs a"):
        build()
