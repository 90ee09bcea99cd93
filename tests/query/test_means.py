import pandas as pd
import pytest
from truth import BOW, ends, trial

import pyrobound as pb

X, Y = pb.Var("x"), pb.Var("y")
DATA = pd.DataFrame({"x": list("aaaabbbbbc"), "y": ["low", "high", "mid", "mid", "high"] * 2})
ORDERED = DATA.assign(y=pd.Categorical(DATA.y, ["low", "mid", "high"], ordered=True))


def test_every_spelling_of_an_effect_gives_one_answer_on_continuous_data():
    spellings = [pb.E(Y.do(x=1) - Y.do(x=0)), -pb.E(Y.do({"x": 0})) + pb.E(Y.do(x=True))]
    assert {ends(pb.bound(BOW, trial(), query)) for query in spellings} == {
        ends(pb.bound(BOW, trial(), pb.ace("x", "y")))
    }


@pytest.mark.parametrize(
    ("query", "value"),
    [
        (pb.P(Y.do(x="a") == "mid"), 2 / 4),
        (pb.P(Y.do(x="b") >= "mid"), 4 / 5),
        (pb.P((X == "c") | ~(Y != "low")), 3 / 10),
        (1 - pb.E(Y * Y / 2), 1 - (4 * 1 + 4 * 4) / 20),
    ],
)
def test_queries_are_in_the_datas_labels(query, value):
    assert ends(pb.bound("x -> y", ORDERED, query)) == pytest.approx([value] * 2)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (pb.P(Y > "low"), "Unordered labels"),
        (pb.E(Y.do(x="a")), "Unordered labels"),
        (pb.P(Y == "top"), "level 'top' cannot occur"),
        (pb.P(X == Y), "different labels"),
        (pb.P(Y), "not an event"),
        (pb.P(Y.do(x=X + 1) == "low"), "Set it to a level"),
    ],
)
def test_a_query_that_has_no_meaning_is_an_error(query, message):
    with pytest.raises(ValueError, match=message):
        pb.bound("x -> y", DATA, query)


def test_a_chained_comparison_cannot_lose_a_side():
    with pytest.raises(TypeError, match="neither true nor false"):
        pb.P(0 <= Y <= 1)
    with pytest.raises(ValueError, match="set twice"):
        Y.do(x=1).do(x=0)
