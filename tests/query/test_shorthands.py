import numpy as np
import pandas as pd
import pytest
from questions import Population
from truth import BOW, ends, table

import pyrobound as pb
from pyrobound.compiler.model import measure

X, Y, M, Z = map(pb.Var, "xymz")
GRAPH = "z -> x -> m -> y; x -> y; x <-> y"
DATA = table(np.arange(16).reshape(2, 2, 2, 2) % 5 * 10 + np.array([[[[90]], [[10]]], [[[10]], [[90]]]]), "zxmy")
EFFECT, CROSSED = Y.do(x=1) - Y.do(x=0), Y.do(x=1, m=M.do(x=0))


@pytest.mark.parametrize(
    ("shorthand", "expression"),
    [
        (pb.att("x", "y"), pb.E(EFFECT * X) / pb.P(X)),
        (pb.late("x", "y", instrument="z"), pb.E(EFFECT, given=X.do(z=1) > X.do(z=0))),
        (pb.cde("x", "y", at={"m": 1}), pb.ace(["x", "m"], "y", [1, 1], [0, 1])),
        (pb.nde("x", "y", mediator="m"), pb.E(CROSSED) - pb.E(Y.do(x=0))),
        (pb.nie("x", "y", mediator="m"), pb.E(Y.do(x=1) - CROSSED)),
        (pb.path_effect("x", "y", paths=[("x", "y")]), pb.E(CROSSED - Y.do(x=0))),
        (pb.path_effect("x", "y", paths=[("x", "m", "y")]), pb.E(Y.do(x=0, m=M.do(x=1)) - Y.do(x=0))),
        (pb.path_effect("x", "y", paths=[("x", "y"), ("x", "m", "y")]), pb.E(EFFECT)),
        (pb.pns("x", "y"), pb.P(Y.do(x=1) > Y.do(x=0))),
        (pb.pn("x", "y"), 1 - pb.E(Y.do(x=0), given=X & Y)),
        (pb.ps("x", "y"), pb.E(Y.do(x=1), given=~X & ~Y)),
    ],
    ids=str,
)
def test_a_shorthand_and_its_expression_agree(shorthand, expression):
    first, second = (
        ends(pb.bound("z -> x -> m -> y; x -> y; m <-> y", DATA, q, counts="n")) for q in (shorthand, expression)
    )
    assert first == pytest.approx(second, abs=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_direct_and_indirect_effects_add_up_to_the_total_in_every_witness(seed):
    people = Population(seed)
    parts = [pb.nde("x", "y", 1, 0, mediator="m"), pb.nie("x", "y", 1, 0, mediator="m"), pb.ace("x", "y", 1, 0)]
    result = pb.bound(people.graph, people.frame(), parts[0], counts="n", engine="adversarial")
    for end, claimed in zip(("lower", "upper"), result.inner, strict=True):
        direct, indirect, total = (measure(result.witness(end), part, 0).value for part in parts)
        assert (direct, direct + indirect) == (pytest.approx(claimed, abs=0.01), pytest.approx(total))


def test_a_path_effect_keeps_apart_two_paths_through_one_mediator():
    rng = np.random.default_rng(0)
    x, first, second, third = rng.normal(size=(4, 2000))
    data = pd.DataFrame({"x": x, "m": 2 * x + first})
    data["w"] = 3 * data.m + second
    data["y"] = 5 * data.m + 7 * data.w + third
    graph, linear = "x -> m -> w -> y; m -> y", [*map(pb.Linear, "mwy")]
    for path, effect in {"xmy": 2 * 5, "xmwy": 2 * 3 * 7}.items():
        result = pb.bound(graph, data, pb.path_effect("x", "y", 1, 0, paths=[tuple(path)]), assume=linear)
        assert ends(result) == pytest.approx([effect] * 2, rel=0.05)


def test_probabilities_of_causation_match_tian_and_pearl():
    cells = {"x": [1, 1, 0, 0], "y": [1, 0, 1, 0]}
    studies = [
        pb.Study(pd.DataFrame({**cells, "n": [2, 998, 28, 972]}), counts="n"),
        pb.Study(pd.DataFrame({**cells, "n": [16, 984, 14, 986]}), counts="n", randomized="x"),
    ]
    found = pb.bound(BOW, studies, [each("x", "y") for each in (pb.pns, pb.pn, pb.ps)])
    expected = [(0.002, 0.016), (1, 1), (0.002, 0.031)]
    assert [ends(each) for each in found.values()] == [pytest.approx(each, abs=5e-4) for each in expected]
    assert all(each.verify() and each.status == "sharp" for each in found.values())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pb.path_effect("x", "y", paths=[("m", "y")]), "from the treatment to the outcome"),
        (lambda: pb.path_effect("z", "y", paths=[("z", "y")]), "z -> y, which is not an edge"),
        (lambda: pb.ace(["x", "m"], "y", 1, 0), "needs 2 values"),
        (lambda: pb.late("x", "y", instrument="w"), "'w', which is not in the model"),
        (lambda: pb.E(Y, given=(X == 1) & (X == 0)), "zero in every model"),
        (lambda: pb.E(Y, given=X + 1), "not an event"),
    ],
)
def test_a_question_with_no_meaning_is_an_error(build, message):
    with pytest.raises(ValueError, match=message):
        pb.bound(GRAPH, DATA, build(), counts="n")
