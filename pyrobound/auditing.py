"""How much of a posterior is prior."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyrobound.construction import Claims, claims_in
from pyrobound.data import Study
from pyrobound.data.table import read_rows
from pyrobound.fitting.sampler import evenly
from pyrobound.isolation import isolated
from pyrobound.model.counterfactuals import Counterfactuals
from pyrobound.model.fits import posterior_draws
from pyrobound.model.running import undisturbed
from pyrobound.model.simulation import Simulator
from pyrobound.query import Query
from pyrobound.report.audit import Audit
from pyrobound.report.posterior import CHAINS
from pyrobound.tables import Session

# All the draws share their units' noise, so that it does not pass for doubt. Its mean is then measured on this many
# fresh sets of units and taken away, which leaves an eighth of a standard error.
FRESH_UNITS = 64
# The most units that a table of counts is written out to.
MOST_ROWS = 50_000


def audit(
    model: Any,
    data: pd.DataFrame,
    query: Query,
    fit: Any,
    *,
    assume: Claims = (),
    draws: int = 500,
    level: float = 0.95,
    **options: Any,
) -> Audit:
    """The posterior of `query` in the user's own model, beside its bounds under that model's graph.

    Args:
        model: A Pyro model.
        data: The frame that it was fitted to.
        query: As for `bound`.
        fit: An `MCMC` that has run; a trained guide, or its `SVI` or `ELBOModule`; an `InferenceData`; or a dict of
            draws by site, which may be grouped by chain.
        assume: Assumptions for the bounds. They do not change the posterior.
        draws: The most draws of the posterior to use.
        level: That of the two intervals that are compared.
        **options: Those of `bound`, such as `inputs=` and `confounded=`.

    >>> import pyro, pyro.distributions as dist, pyrobound as pb
    >>> def model(t, y):
    ...     rates = pyro.sample("rates", dist.Uniform(0, 1).expand([2]).to_event(1))
    ...     with pyro.plate("rows", len(t)):
    ...         pyro.sample("y", dist.Bernoulli(rates[0] + t * (rates[1] - rates[0])), obs=y)
    >>> data = pd.DataFrame({"t": [0.0, 0, 1, 1], "y": [0.0, 1, 0, 1], "n": [300, 200, 100, 400]})
    >>> fit = {"rates": torch.tensor([0.4, 0.8]) + torch.linspace(-0.03, 0.03, 20)[:, None] * torch.tensor([-1, 1])}
    >>> options = {"inputs": {"t": "t", "y": "y"}, "confounded": [("t", "y")], "counts": "n"}
    >>> round(audit(model, data, pb.ace("t", "y"), fit, **options).assumed, 1)
    0.9
    """
    if not callable(model):
        raise TypeError("audit needs the Pyro model that was fitted. A graph has no posterior.")
    if not isinstance(draws, int) or draws < CHAINS:
        raise ValueError(f"draws={draws!r} is too few. Give a whole number, {CHAINS} or more.")
    session = Session.open(model, data, **options)
    source, claims = session.source, claims_in(assume)
    if len(source.studies) > 1:
        raise ValueError("audit takes the one frame that the model was fitted to, and not several studies.")
    with isolated(), undisturbed(source.seed), torch.no_grad():
        problem, study = source.pose(query, claims), source.studies[0]
        # The hidden causes that confounded= adds are no part of the model that was fitted.
        reading = replace(source, confounded=[]).restricted(claims)[0].reading
        units, weights = _units(study)
        simulator = Simulator(reading, study.frame, units, source.inputs or {})
        weights = weights[simulator.order.numpy()]
        rows = np.arange(units) if simulator.in_place else evenly(weights, units)
        worlds = Counterfactuals(simulator, problem.encoded, rows, weights if simulator.in_place else None)
        given = simulator.program.arguments(simulator.arguments(simulator.own))
        samples = posterior_draws(fit, model, given, *worlds.sites(len(study.frame)), draws)
        worlds.use(samples[0].keys())
        found = np.array([worlds.value(sample, source.seed, 0) for sample in samples])
        again = enumerate(np.linspace(0, len(samples) - 1, FRESH_UNITS).round().astype(int), start=1)
        found += np.mean([worlds.value(samples[at], source.seed, turn) - found[at] for turn, at in again])
        simulator.check_ranges()
    if not np.isfinite(found).all():
        raise ValueError(f"{problem.query} has no value in some of the posterior's draws. Widen its condition.")
    result = Audit(found, session.bound(problem), level, tuple(sorted(worlds.redrawn)))
    result.bounds.confidence(level)
    return result


def _units(study: Study) -> tuple[int, np.ndarray]:
    """How many units are to stand for the frame, and the weights of its rows."""
    recorded = len(study.frame)
    if study.counts is None and study.weights is None:
        return recorded, np.full(recorded, 1 / recorded)
    rows = read_rows(study.frame, (), study.counts, study.weights, None)
    return max(recorded, int(min(rows.count.sum(), MOST_ROWS))), rows.weight
