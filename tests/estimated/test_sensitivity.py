import numpy as np
import pandas as pd
import pytest
import torch
from scipy import optimize, stats
from scipy.special import expit
from truth import BOW, coin, ends, table

import pyrobound as pb
from pyrobound.compiler.model import replay

ACE, GRAPH = pb.ace("x", "y"), f"{BOW}; c -> {{x y}}"
COUNTS = np.random.default_rng(0).integers(20, 200, size=(3, 2, 4))


def reweighted(counts, gamma, sign):
    """The extreme mean at each dose, by a linear programme over the weights of the seen outcomes."""
    for dose, direction in ((1, sign), (0, -sign)):
        total = 0
        for seen, unseen in zip(counts[:, dose], counts[:, 1 - dose].sum(1), strict=True):
            values = np.arange(len(seen))
            best = optimize.linprog(
                -direction * seen * values, A_eq=[seen], b_eq=[seen.sum()], bounds=(1 / gamma, gamma)
            )
            total += seen @ values + unseen * (best.x * seen) @ values / seen.sum()
        yield total / counts.sum()


@pytest.mark.parametrize("gamma", [1, 1.5, 4])
def test_tables_match_a_linear_programme(gamma):
    result = pb.bound(GRAPH, table(COUNTS, "cxy"), ACE, assume=pb.Sensitivity("x", gamma), counts="n")
    assert ends(result) == pytest.approx([np.subtract(*reweighted(COUNTS, gamma, sign)) for sign in (-1, 1)])
    assert (result.status, bool(result.verify())) == ("sharp", True)


def test_a_witness_keeps_the_odds_given_both_potential_outcomes_within_gamma():
    witness = pb.bound(BOW, table(COUNTS[0], "xy"), ACE, assume=pb.Sensitivity("x", 2), counts="n").witness("upper")
    latents = witness.draw_latents(2**17, 0)
    with torch.no_grad():
        units = pd.DataFrame({f"y{dose}": replay(witness, latents, {"x": dose})["y"].numpy() for dose in (0, 1)})
        units["x"] = replay(witness, latents)["x"].numpy()
    kinds = units.groupby(["y0", "y1"]).x.agg(["mean", "size"]).query("size > 2000")["mean"]
    ratios = kinds / (1 - kinds) * (1 - units.x.mean()) / units.x.mean()
    assert (ratios.min(), ratios.max()) == pytest.approx((0.5, 2), rel=0.05)


def test_uneven_noise_matches_the_gaussian_closed_form_for_the_effect_and_for_the_treated():
    rng = np.random.default_rng(0)
    c, noise = rng.normal(size=(2, 10_000))
    x, spread = coin(rng, expit(c)), 0.5 + expit(2 * c)
    data, reach = (
        pd.DataFrame({"c": c, "x": x, "y": x + c + spread * noise}),
        1.5 * stats.norm.pdf(stats.norm.ppf(2 / 3)),
    )
    found = pb.bound(GRAPH, data, [ACE, pb.att("x", "y")], assume=pb.Sensitivity("x", 2))
    for result, scale in zip(found.values(), [spread.mean(), spread[x == 1].mean()], strict=True):
        assert ends(result) == pytest.approx([1 - reach * scale, 1 + reach * scale], abs=0.08)
        assert result.verify()


@pytest.mark.parametrize(
    ("graph", "name", "message"),
    [("c -> {x y}; x -> y", "x", "No unmeasured confounder"), (GRAPH, "c", "nothing to limit")],
)
def test_it_is_refused_where_it_has_no_meaning(graph, name, message):
    with pytest.raises(ValueError, match=message):
        pb.bound(graph, table(COUNTS, "cxy"), ACE, assume=pb.Sensitivity(name, 2), counts="n")
