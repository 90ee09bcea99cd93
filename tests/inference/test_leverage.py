import numpy as np
import pytest
from scipy import linalg

from pyrobound.inference.leverage import Membership, Sandwich


def fitted(unit, terms, repeats):
    rows, weight = np.arange(len(unit)), repeats[unit] / repeats[unit].sum()
    design = linalg.qr(np.sqrt(weight)[:, None] * terms, mode="economic")[0]
    members = Membership(row=rows, share=np.ones(len(rows)), unit=unit, repeats=repeats)
    return design, Sandwich.of(design, design, weight, members)


def test_the_covariance_is_cr2():
    rng = np.random.default_rng(0)
    unit, residuals = np.append(np.arange(12), rng.integers(10, size=40)), rng.normal(size=(52, 1))
    design, sandwich = fitted(unit, rng.normal(size=(52, 3)), np.ones(12))
    blocks = [(design[unit == each], residuals[unit == each, 0]) for each in range(12)]
    scores = np.array([own.T @ linalg.solve(linalg.sqrtm(np.eye(len(e)) - own @ own.T), e) for own, e in blocks])
    assert sandwich.covariance(sandwich.scores(residuals))[0, :, 0] == pytest.approx(scores.T @ scores)


def test_a_mean_of_repeated_rows_has_one_degree_of_freedom_less_than_their_number():
    _, sandwich = fitted(np.arange(3), np.ones((3, 1)), np.array([1.0, 4, 7]))
    assert sandwich.freedom(np.ones((1, 1))) == pytest.approx([11])
