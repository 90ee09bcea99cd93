import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from truth import coin, read_data

from pyrobound.fitting.critic import distance, unexplained
from pyrobound.fitting.kernels import expand, fit_kernel
from pyrobound.fitting.regressions import fit_distribution
from pyrobound.nuisance.folds import CrossFitting

CHANCES = (np.arange(4000) + 0.5) / 4000


def data_of(**columns):
    return read_data(pd.DataFrame(columns), list(columns))


@pytest.mark.parametrize("at", [0.2, 0.8])
def test_a_fitted_distribution_has_the_true_mean_and_spread(at):
    rng = np.random.default_rng(0)
    x = rng.random(10_000)
    law = fit_distribution(
        data_of(x=x, y=np.sin(6 * x) + (0.1 + 0.4 * x) * rng.normal(size=len(x))), "y", ["x"], CrossFitting()
    )
    drawn = law.draw({"x": np.full(len(CHANCES), at)}, CHANCES)
    assert drawn.mean() == pytest.approx(np.sin(6 * at), abs=0.05)
    assert drawn.std() == pytest.approx(0.1 + 0.4 * at, rel=0.25)


def test_draws_of_an_outcome_keep_its_mean_at_the_edge_of_its_range():
    rng = np.random.default_rng(0)
    x = rng.random(4000)
    law = fit_distribution(
        data_of(x=x, y=coin(rng, x) * rng.exponential(size=len(x))), "y", ["x"], CrossFitting(), mean_matters=True
    )
    drawn = law.draw({"x": np.full(len(CHANCES), 0.05)}, CHANCES)
    assert drawn.min() >= 0
    assert drawn.mean() == pytest.approx(law.mean({"x": np.array([0.05])}, 1)[0], abs=0.002)


def test_sampled_variables_of_a_chain_are_independent_of_one_another():
    rng = np.random.default_rng(0)
    data = data_of(**{name: rng.normal(size=5000) for name in "abc"})
    branches = expand([fit_kernel(data, name, [], CrossFitting()) for name in "abc"], {}, np.arange(200), 0)
    np.testing.assert_allclose(np.corrcoef([branches.values[name] for name in "abc"]), np.eye(3), atol=0.02)


def test_the_critic_finds_a_missed_bend_and_no_fault_in_noise():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 5000))
    audit = [
        unexplained(x[:, None], errors[:, None], np.ones(5000), 5000, 0) for errors in (noise, noise + np.sin(2 * x))
    ]
    assert audit == [0, pytest.approx(0.5**0.5, abs=0.06)]


def test_the_critic_tells_a_copy_of_the_data_from_one_that_has_lost_a_dependence():
    rng = np.random.default_rng(0)
    x = rng.normal(size=5000)
    y = coin(rng, expit(2 * x)).astype(float)
    assert distance(data_of(x=x, y=y), {"x": x, "y": y}, 0) == 0
    assert distance(data_of(x=x, y=y), {"x": x, "y": rng.permutation(y)}, 0) > 0.15
