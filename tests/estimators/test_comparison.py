import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from scipy.special import expit
from truth import BOW, INSTRUMENT, coin, read_data, trial

from pyrobound.estimators import baselines
from pyrobound.graphs.text import parse

ADJUSTED = "c -> {x y}; x -> y"
NUMBERS = ["estimate", "standard_error", "lower", "upper"]


def sample(rows=500, dose=False):
    rng = np.random.default_rng(0)
    c = rng.normal(size=rows)
    x = 0.5 * c + rng.normal(size=rows) if dose else coin(rng, expit(c))
    return pd.DataFrame({"c": c, "x": x, "y": coin(rng, expit(x + c)), "g": np.arange(rows) // 5})


def test_the_regressions_match_statsmodels():
    data = sample()
    found = baselines(ADJUSTED, data, "x", "y", cluster="g")
    linear = smf.ols("y ~ x + c", data).fit(cov_type="cluster", cov_kwds={"groups": data.g}, use_t=True)
    expected = [linear.params["x"], linear.bse["x"], *linear.conf_int().loc["x"]]
    assert found.to_frame().loc["linear regression", NUMBERS].tolist() == pytest.approx(expected)
    margins = smf.logit("y ~ x + c", data).fit(disp=False).get_margeff(dummy=True)
    assert found["logistic regression"].estimate == pytest.approx(margins.margeff[0])


def test_the_score_regression_is_the_one_done_by_hand():
    data = sample()
    data["e"] = smf.logit("x ~ c", data).fit(disp=False).predict()
    means = [smf.ols("y ~ e + I(e**2)", data[data.x == arm]).fit().predict(data).mean() for arm in (1, 0)]
    assert baselines(ADJUSTED, data, "x", "y")["propensity score"].estimate == pytest.approx(means[0] - means[1])


def test_doses_follow_hirano_and_imbens():
    data = sample(dose=True)
    dose = smf.ols("x ~ c", data).fit()
    score = stats.norm(dose.predict(), dose.resid.std(ddof=0)).pdf
    fit = smf.ols("y ~ x * r + I(x**2) + I(r**2)", data.assign(r=score(data.x))).fit()
    means = [fit.predict(data.assign(x=level, r=score(level))).mean() for level in (1.0, -0.5)]
    found = baselines(ADJUSTED, data, "x", "y", 1, -0.5)
    assert found["propensity score"].estimate == pytest.approx(means[0] - means[1])


@pytest.mark.parametrize("dose", [False, True])
def test_standard_errors_match_the_jackknife(dose):
    data = sample(1000, dose).assign(g=np.arange(1000) % 25)
    left_out = [baselines(ADJUSTED, data[data.g != g], "x", "y", 1, 0).to_frame().estimate[:3] for g in range(25)]
    found = baselines(ADJUSTED, data, "x", "y", 1, 0, cluster="g").to_frame().standard_error[:3]
    assert found.to_numpy() == pytest.approx(np.std(left_out, axis=0) * np.sqrt(24), rel=0.06)


def test_only_the_instrument_escapes_hidden_confounding():
    found = baselines(f"{INSTRUMENT}; c -> {{x y}}", trial(20_000), "x", "y", level=0.999)
    assert found.covariates == ("c",)
    assert found["instrument"].lower < 1 < found["instrument"].upper < found["linear regression"].lower
    assert "does not justify" in found["linear regression"].note
    assert (found["logistic regression"].applies, found["logistic regression"].note) == (False, "'y' is not binary.")


def test_counts_weights_and_data_that_were_read_agree_with_repeated_rows():
    data = trial(300).assign(n=[1, 4, 0] * 100).eval("y = y > 0")
    graph, long = parse(f"{INSTRUMENT}; c -> {{x y}}"), data.loc[data.index.repeat(data.n)]
    expected = baselines(graph, long, "x", "y").to_frame()[NUMBERS].to_numpy()
    for found in (
        baselines(graph, data, "x", "y", counts="n"),
        baselines(graph, read_data(long, list("czxy")), "x", "y"),
    ):
        assert found.to_frame()[NUMBERS].to_numpy() == pytest.approx(expected, rel=1e-5)
    assert baselines(graph, data, "x", "y", weights="n").to_frame().estimate.to_numpy() == pytest.approx(expected[:, 0])


def test_data_that_were_read_keep_their_clusters():
    data = sample().assign(c=lambda frame: frame.c > 0)
    found = baselines(parse(ADJUSTED), read_data(data, list("cxy"), cluster="g"), "x", "y")["linear regression"]
    linear = smf.ols("y ~ x + c", data).fit(cov_type="cluster", cov_kwds={"groups": data.g})
    assert found.standard_error == pytest.approx(linear.bse["x"])


def test_labels_are_compared_as_asked_and_a_mediator_is_left_alone():
    data = pd.DataFrame({"x": list("abc") * 20, "m": np.arange(60) % 3 * 1.5, "y": np.arange(60.0) ** 2})
    found = baselines("x -> m -> y", data, "x", "y", "c", "a").to_frame()
    means = data.groupby("x").y.mean()
    assert found.estimate.dropna().tolist() == pytest.approx([means["c"] - means["a"]] * 2)
    assert found.note["instrument"] == "The graph has no instrument."


def test_a_method_that_cannot_work_says_why():
    data = sample(100)
    assert "missing in 1 rows" in baselines(ADJUSTED, data.assign(c=data.c.shift()), "x", "y")["propensity score"].note
    assert "does not vary" in baselines(ADJUSTED, data.assign(c=data.x), "x", "y")["linear regression"].note
    assert "Positivity fails" in baselines(ADJUSTED, data.assign(x=data.c > 0), "x", "y")["propensity score"].note
    assert "perfectly" in baselines(BOW, data.assign(y=data.x), "x", "y")["logistic regression"].note


def test_a_dose_needs_its_levels():
    with pytest.raises(ValueError, match="Give two different levels"):
        baselines(ADJUSTED, sample(dose=True), "x", "y")
