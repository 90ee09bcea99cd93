"""What the pictures draw, read back from their axes."""

import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
from truth import BOW, INSTRUMENT, trial

import pyrobound as pb

ACE = pb.ace("x", "y")


@pytest.fixture(autouse=True)
def closed():
    yield
    plt.close("all")


def bars(ax):
    labels = [label.get_text() for label in ax.get_yticklabels()]
    found = (segment for lines in ax.collections for segment in lines.get_segments())
    return {labels[round(segment[0, 1])]: tuple(segment[:, 0]) for segment in found}


def test_a_result_is_drawn_with_each_of_its_intervals_beside_others():
    result, own = pb.bound(INSTRUMENT, trial(), ACE), plt.subplots()[1]
    assert result.plot(own, 0.9, beside={"a trial": (0.5, 1.5), "a guess": 2.0}) is own
    assert bars(own) == {
        "attained by the witnesses": result.inner,
        "bounds": (result.lower, result.upper),
        "90% confidence": result.confidence(0.9),
        "a trial": (0.5, 1.5),
    }


def test_an_infinite_end_runs_to_the_edge():
    ax = pb.bound(BOW, trial(), pb.E(pb.Var("y").do(x=1)), assume=pb.Range("y", -20, np.inf)).plot()
    assert bars(ax)["bounds"][1] == ax.get_xlim()[1]


def test_the_progress_ends_at_the_answer():
    result = pb.bound(INSTRUMENT, trial(), ACE)
    ax = result.plot_progress()
    lower, upper = (line.get_ydata() for line in ax.lines)
    assert (lower[-1], upper[-1]) == result.inner
    step, height = ax.collections[0].get_paths()[0].vertices.T
    assert np.ptp(height[step == step.max()]) < np.ptp(height[step == step.min()])


def test_a_witness_is_drawn_beside_the_data_and_under_each_intervention():
    data = trial().assign(y=lambda frame: frame.y > 0)
    result = pb.bound(BOW, data, ACE)
    ax = result.plot_witness("upper")
    shares = {each.get_label(): each.datavalues[1] for each in ax.containers}
    assert [shares["data"], shares["upper witness"]] == pytest.approx([data.y.mean()] * 2, abs=0.002)
    assert shares["upper witness, do(x=1)"] - shares["upper witness, do(x=0)"] == pytest.approx(result.upper, abs=0.002)


def test_names_stay_text_in_pictures_and_in_html():
    names = {"x": r"dose $\oops$ é", "y": "<b>cost</b> in $"}
    data = trial(300).rename(columns=names)
    data[names["x"]] = data[names["x"]].map({0: r"$\no$", 1: "<i>"})
    graph = pb.Graph(edges=[tuple(names.values())], bidirected=[tuple(names.values())])
    query = pb.ace(*names.values(), "<i>", r"$\no$")
    result, both = pb.bound(graph, data, query), pb.bound(graph, data, {r"$\bad$ <u>": query})
    drawn = [result.plot(beside={r"$\x$": 0}), both.plot(confidence=0.9), result.plot_progress()]
    for ax in [*drawn, result.plot_witness("lower"), result.plot_witness("lower", names["x"])]:
        ax.figure.savefig(io.BytesIO(), format="png")
    for page in (result._repr_html_(), both._repr_html_()):
        assert not any(tag in page for tag in ("<b>", "<i>", "<u>"))
        assert page.count("$") == page.count("<span>$</span>") > 0
