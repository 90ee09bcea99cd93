"""How strong each observed covariate would be as an unmeasured confounder: benchmarks (Cinelli and Hazlett, 2020).

A covariate's partial R² is the share by which it lowers a residual variance, given all the others. For the treatment
it is the share by which leaving it out lowers the variance of the Riesz representer. Under `Linear` the two agree.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real

import numpy as np
import pandas as pd
from scipy import linalg, special

from pyrobound.assumptions import PartialR2
from pyrobound.data import Data, Floats, quantiles
from pyrobound.equations.omitted_variable import OmittedVariable
from pyrobound.estimated.partial_r2 import covariates, fit_short, is_linear, unconfounded, value_under
from pyrobound.estimated.representers import NOT_A_MEAN, representers
from pyrobound.exports import Markup, format_cells
from pyrobound.fitting.bases import span
from pyrobound.fitting.partition import hats
from pyrobound.isolation import isolated
from pyrobound.nuisance.means import fit_mean
from pyrobound.problem import Problem
from pyrobound.solution import Unsuitable

# A number acts on the log odds through this many hat functions. Gamma is a maximum, which more would drive up by noise.
ODDS_KNOTS = 4
# Shares below this are rounding.
DUST = 1e-12


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """Covariates as benchmarks for confounding, from `pyrobound.calibrate`. Each is computed on first use."""

    variable: str  # the treatment, or the instrument
    groups: Mapping[str, tuple[str, ...]]  # each covariate alone, and the named groups
    _means: Sequence[Problem]  # one for each mean in the query, on the complete rows
    _covariates: tuple[str, ...]
    _known: dict[str, tuple[float, float]] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, problem: Problem, instrument: str | None, groups: Mapping[str, Iterable[str] | str]) -> Calibration:
        name, data = limited_variable(problem, instrument), problem.data
        try:
            if len(problem.samples) > 1 or problem.samples[0].randomized:
                raise Unsuitable("it needs a single observational sample")
            if instrument and len(problem.treatments) > 1:
                raise Unsuitable(f"it sets several variables. Ask for the effect of {name!r} on the outcome instead")
            given = covariates(problem, name)
        except Unsuitable as reason:
            raise _refusal(problem, reason) from None
        named = {key: (each,) if isinstance(each, str) else tuple(each) for key, each in groups.items()}
        for key, members in named.items():
            if not members or not {*members} <= {*given} or key in given:
                raise ValueError(
                    f"groups= has {key!r}: {list(members)}. Give it a new name, and some of the covariates "
                    f"{sorted(given)}."
                )
        if not given:
            raise ValueError(f"The graph has no covariate to compare a confounder of {name!r} with. Add some.")
        read, restrictions = {*problem.relevant, name, *given}, problem.restrictions
        for each in data.ordered(read & data.incomplete & {*restrictions.censored, *restrictions.missing_odds}):
            raise ValueError(
                f"{problem.query} cannot be calibrated, because the rows that show {each!r} in full are not a random "
                "sample, and calibration does not reweight them. Calibrate on an outcome that every row shows, or "
                "pass just those rows to get their shares."
            )
        complete: Floats = np.isnan([data.values[each] for each in read]).sum(0) == 0
        if not complete.any():
            raise _refusal(problem, Unsuitable("every row is missing a value"))
        whole = problem if complete.all() else problem.on(data.where(complete), problem.graph)
        means = [whole.asking(mean.numerator) for mean in problem.encoded.means()]
        # A covariate that the query names cannot be hidden from it.
        singles = {each: (each,) for each in sorted(given) if each not in problem.encoded.named}
        return cls(name, singles | named, [each for each in means if each.moved], given)

    def to_frame(self) -> pd.DataFrame:
        """A row for each covariate and group: its `gamma`, and its partial R² with the `treatment` and the `outcome`.

        Gamma is the most by which it changes any row's odds in a logistic regression, and NaN for a continuous
        treatment.
        """
        rows = {name: (self.gamma(name), *self._shares(name)) for name in self.groups}
        return pd.DataFrame.from_dict(rows, "index", columns=["gamma", "treatment", "outcome"]).rename_axis("covariate")

    def to_latex(self, *, caption: str | None = None, label: str | None = None) -> str:
        """`to_frame()` as a table for a paper, which needs booktabs. With `caption=""` it is a bare tabular."""
        return self._formatted("latex", caption, label)

    def to_markdown(self, *, caption: str | None = None) -> str:
        """`to_frame()` as a table for a report."""
        return self._formatted("markdown", caption, None)

    def _formatted(self, markup: Markup, caption: str | None, label: str | None) -> str:
        frame, outcome = self.to_frame(), " and ".join(self._means[0].outcomes)
        cells = frame[["treatment", "outcome"]].map("{:.4f}".format).rename_axis("Covariate")
        cells.columns = pd.Index([f"Partial R² with {name}" for name in (self.variable, outcome)])
        if frame.gamma.notna().any():
            cells.insert(0, "Γ", frame.gamma.map("{:.2f}".format))
        usual = f"Strength of each covariate as a confounder of {self.variable}, given the others"
        return format_cells(cells, markup, usual if caption is None else caption, label)

    def like(self, name: str, times: float = 1) -> PartialR2:
        """The `PartialR2` of a confounder this many times as strong as a covariate, and unrelated to them all."""
        self._require(name)
        if not (isinstance(times, Real) and 0 <= times < math.inf):
            raise ValueError(f"times={times!r} is not a finite number of zero or more. For twice as strong, give 2.")
        treatment, outcome = self._shares(name)
        if times * treatment >= 1 - treatment:
            most = (1 - treatment) / treatment
            raise ValueError(
                f"A confounder {times:g} times as strong as {name!r} would explain all the residual variance of "
                f"{self.variable!r}. Give times= under {most:.3g}."
            )
        # Holding the treatment fixed ties the two causes together, by this partial R² (Cinelli and Hazlett, 2020).
        tied = times * treatment**2 / (1 - times * treatment) / (1 - treatment)
        factor = (math.sqrt(times) + math.sqrt(tied)) ** 2 / (1 - tied)
        share = factor * outcome / max(1 - outcome, DUST)
        return PartialR2(self.variable, treatment=times * treatment / (1 - treatment), outcome=min(share, 1.0))

    def _require(self, name: str) -> None:
        if name not in self.groups:
            raise ValueError(f"{name!r} is not a covariate or a group. Name one of {list(self.groups)}.")

    def _rest(self, name: str) -> tuple[str, ...]:
        return tuple(each for each in self._covariates if each not in self.groups[name])

    def _shares(self, name: str) -> tuple[float, float]:
        """Where the query has several means or functions, the largest of each."""
        if name not in self._known:
            found = [np.zeros(2)]
            for problem in self._means:
                shares = _by_least_squares if is_linear(problem) else _by_learners
                try:
                    with isolated(problem.device):
                        found += shares(problem, self.variable, self._covariates, self._rest(name))
                except Unsuitable as reason:
                    raise _refusal(problem, reason) from None
            treatment, outcome = np.max(found, axis=0).tolist()
            self._known[name] = treatment * (treatment > DUST), outcome * (outcome > DUST)
        return self._known[name]

    def gamma(self, name: str) -> float:
        """A covariate's gamma alone, which needs none of the fits behind its partial R²."""
        self._require(name)
        data, column = self._means[0].data, self._means[0].data.columns[self.variable]
        if not column.discrete:
            return math.nan
        asked = {level for each in self._means for level in each.settings.get(self.variable, ())}
        levels = column.points[1:] if len(column.points) == 2 else sorted(asked) or column.points
        gaps = [
            _log_odds(data, self.variable, level, self._covariates)
            - _log_odds(data, self.variable, level, self._rest(name))
            for level in levels
        ]
        return float(np.exp(np.abs(gaps).max()))

    def __repr__(self) -> str:
        return self.to_frame().to_string()


def _refusal(problem: Problem, reason: Exception) -> ValueError:
    return ValueError(f"{problem.query} cannot be calibrated, because {str(reason) or NOT_A_MEAN}.")


def limited_variable(problem: Problem, instrument: str | None) -> str:
    """The instrument, or else the query's one treatment."""
    if instrument is not None and instrument not in problem.graph.observed:
        raise ValueError(f"instrument={instrument!r} is not in the model. Name one of {list(problem.graph.observed)}.")
    if not problem.moved or (instrument is None and len(problem.treatments) != 1):
        raise ValueError(
            f"{problem.query} does not set one treatment that affects its outcome. Ask for an effect such as "
            "ace('x', 'y'), or name an instrument=."
        )
    return instrument or next(iter(problem.treatments))


def _by_least_squares(problem: Problem, name: str, given: Sequence[str], rest: Sequence[str]) -> list[Floats]:
    """For an instrument, the outcome's share is the largest that any y - b x has."""
    data, contrast = problem.data, fit_short(problem, name, given)[1]
    count = len(contrast)

    def terms(names: Iterable[str]) -> list[Floats]:
        return [data.columns[each].terms(data.values[each]) for each in names]

    def variances(names: Sequence[str]) -> tuple[float, Floats]:
        responses = [data.values[each] / data.columns[each].spread for each in data.ordered(problem.changed - {name})]
        left = np.sqrt(data.weight)[:, None] * np.column_stack([*terms([name]), *responses])
        basis = span(terms(names), data.weight)
        left -= basis @ (basis.T @ left)
        own, others = left[:, :count], left[:, count:]
        others = others - own @ linalg.lstsq(own, others)[0]
        return float(contrast @ linalg.solve(own.T @ own, contrast)), others.T @ others

    size, residual = data.once(("variances", name, problem.changed, contrast.tobytes()), lambda: variances(given))
    less, more = variances(rest)
    return [np.array([1 - less / size, np.linalg.eigvals(linalg.pinvh(more, DUST) @ (more - residual)).real.max()])]


def _by_learners(problem: Problem, name: str, given: Sequence[str], rest: Sequence[str]) -> list[Floats]:
    if hidden := problem.encoded.named.intersection(given).difference(rest):
        raise Unsuitable(f"it depends on {min(hidden)}, so that covariate cannot be left out")
    fewer = replace(problem, graph=problem.graph.subgraph({*problem.graph.observed} - {*given} | {*rest}))
    pairs = (representers(unconfounded(at, names), names) for at, names in ((problem, given), (fewer, rest)))
    found = [
        1 - np.array([short.size / long.size, long.unexplained / short.unexplained])
        for long, short in zip(*pairs, strict=True)
        if long.size > 0 and short.unexplained > 0
    ]
    if not problem.data.discrete([name]):
        # A dose's fitted representer can miss a covariate. For a small shift of a normal dose, its share is this one.
        data, doses = problem.data, problem.data.values[name]
        means = (fit_mean(data, doses, names, problem.fitting, (), [name]).held_out() for names in (given, rest))
        left, more = (data.weight @ (doses - mean) ** 2 for mean in means)
        found.append(np.array([1 - left / more, 0]))
    return found


def _log_odds(data: Data, name: str, level: float, given: tuple[str, ...]) -> Floats:
    """Under a standard normal prior, since a small group may all have one level."""
    from sklearn.linear_model import LogisticRegression  # it takes longer to import than most bounds do

    def terms(each: str) -> Floats:
        column, values = data.columns[each], data.values[each]
        knots = np.unique(quantiles(values, data.weight, np.linspace(0, 1, ODDS_KNOTS)))
        if not column.ordered or len(knots) < 2:
            return column.terms(values)
        below, share = hats(values, knots)
        return np.eye(len(knots))[below] * (1 - share[:, None]) + np.eye(len(knots))[below + 1] * share[:, None]

    def fit() -> Floats:
        design, had = np.hstack([np.zeros((len(data), 1)), *map(terms, given)]), data.values[name] == level
        if had.all() or not had.any():
            return np.zeros(len(data))
        model = LogisticRegression(max_iter=1000, tol=1e-7).fit(design, had, data.weight * data.rows)
        return model.decision_function(design)

    return data.once(("log odds", name, level, given), fit)


def classical_robustness(problem: Problem, name: str, threshold: float, level: float) -> float:
    """Cinelli and Hazlett's robustness value for a two-sided t test, whose errors are independent and equally noisy.

    It is NaN except for an average effect under `Linear`, on complete rows without weights or clusters.
    """
    data = problem.data
    if not (is_linear(problem) and problem.contrast and problem.plain) or data.incomplete & problem.relevant:
        return math.nan
    omitted = OmittedVariable(*fit_short(problem, name, covariates(problem, name)), 0.0)
    centre, further = (value_under(problem, omitted.equation(change)) for change in (0, 1))
    freedom, simple = omitted.form.units_left - 1, math.isclose(data.size, omitted.form.units)
    if data.units.members is not None or not simple or freedom < 1 or centre == further:
        return math.nan
    critical = special.stdtrit(freedom, (1 + level) / 2) / math.sqrt(freedom)
    strength = omitted.least_factor((threshold - centre) / (further - centre))
    if strength * critical > 1:
        return float(1 - (1 + critical**2) / (1 + strength**2))
    spare = max(strength - critical, 0) ** 2
    return (math.sqrt(spare**2 + 4 * spare) - spare) / 2
