"""A start for the networks: maximum likelihood on sampled units, by stochastic EM.

    maximise  the sum over units of  log sum_k gate(k | context) * product over worlds and v of p(v | parents, k)

A unit is seen in the actual world and in the query's, so the networks inherit how a witness ties those together.
"""

from __future__ import annotations

from collections.abc import Collection, Generator, Mapping, Sequence
from typing import Any

import torch

from pyrobound.compiler.model import Tensors, natural
from pyrobound.compiler.neural import Gate, NeuralModel, ResponseNet
from pyrobound.compiler.neural_columns import encode

# Steps before any unit has an atom; then rounds of drawing the atoms, with so many steps after each.
COMMON_STEPS, ROUNDS, STEPS = 40, 6, 25
BATCH, RATE, LAST_RATE = 1024, 0.05, 0.01
CLUSTERING_ROUNDS = 10
# Atoms are few, and must be sharp in what the query names. Other variables count this much in the clustering.
ASIDE = 0.2
# The units that are sampled. Twice as many were slower and no better.
START_UNITS = 2**12


class Start:
    """Fits some of a model's variables, which must be whole c-components. The first of `worlds` is the actual one."""

    def __init__(
        self,
        model: NeuralModel,
        names: Sequence[str],
        worlds: Sequence[tuple[Mapping[str, object], Tensors]],
        seed: int,
        named: Collection[str] = (),
    ) -> None:
        """Each world is what was set in it, and every variable's values. The query speaks of those `named`."""
        self.named = named
        self.generator = torch.Generator().manual_seed(seed)
        self.responses: list[ResponseNet] = [each.response_net for each in model.order if each.variable in names]  # type: ignore[misc]
        sites = {site for each in self.responses for site in each.equation.causes}
        self.gates: list[Gate] = [gate for gate in model.gates if gate.site in sites]  # type: ignore[misc]
        self.actual = dict(worlds[0][1]) | {natural(name): value for name, value in worlds[0][1].items()}
        self.seen = {each: self._seen(each, worlds) for each in self.responses}
        first = next(iter(self.actual.values()))
        self.count, self.device = len(first), first.device
        self.atoms = {site: torch.zeros_like(first, dtype=torch.long) for site in sites}
        self.weights = [weight for part in (*self.responses, *self.gates) for weight in part.parameters()]

    def _seen(
        self, response: ResponseNet, worlds: Sequence[tuple[Mapping[str, object], Tensors]]
    ) -> tuple[Tensors, torch.Tensor]:
        """The variable and its parents by world and unit, and where those parents are new to the unit."""
        name = response.column.name
        runs = [self.actual | dict(values) for held, values in worlds if name not in held]
        values = {key: torch.stack([run[key] for run in runs]) for key in (name, *response.reads) if key in self.actual}
        same = torch.ones_like(values[name], dtype=torch.bool).expand(len(runs), -1, -1)
        for key in set(values) - {name}:
            same = same & (values[key] == values[key][:, None])
        # The actual world drops out if later ones repeat it. It would otherwise sort the units by their parents,
        # of which atoms are independent.
        fresh = torch.stack([~same[place, place + 1 :].any(0) for place in range(len(runs))])
        kept = fresh.any(1)
        return {key: value[kept] for key, value in values.items()}, fresh[kept].float()

    def _log_prob(self, response: ResponseNet, atoms: Tensors, units: torch.Tensor) -> torch.Tensor:
        values, fresh = self.seen[response]
        own = [atoms[site] for site in response.equation.causes]
        return (response.log_prob(own, {key: at[:, units] for key, at in values.items()}) * fresh[:, units]).sum(0)

    def _maximise(self, optimiser: torch.optim.Optimizer, steps: int, gated: bool = True) -> None:
        for _ in range(steps):
            units = torch.randint(self.count, (BATCH,), generator=self.generator).to(self.device)
            atoms = {site: each[units] for site, each in self.atoms.items()}
            with torch.enable_grad():
                total: Any = sum(self._log_prob(each, atoms, units).mean() for each in self.responses)
                for gate in self.gates if gated else ():
                    log_probs = gate.log_probs({key: self.actual[key][units] for key in gate.context})
                    total = total + log_probs.expand(BATCH, -1).gather(1, atoms[gate.site][:, None]).mean()
                optimiser.zero_grad()
                (-total).backward()
            optimiser.step()

    @torch.no_grad()
    def _draw_atoms(self) -> None:
        """One sweep of Gibbs sampling."""
        for gate in self.gates:
            atoms = {site: each[:, None] for site, each in self.atoms.items()}
            atoms[gate.site], scores = torch.arange(len(gate.logits), device=self.device), gate.log_probs(self.actual)
            for response in (each for each in self.responses if gate.site in each.equation.causes):
                scores = scores + self._log_prob(response, atoms, self._all)
            uniform = torch.rand(self.count, 1, generator=self.generator).to(self.device)
            self.atoms[gate.site] = gate.pick(scores.log_softmax(-1), {gate.site: uniform})

    @property
    def _all(self) -> torch.Tensor:
        return torch.arange(self.count, device=self.device)[:, None]

    @torch.no_grad()
    def _cluster(self) -> None:
        """Give the units their first atoms by k-means on their residuals, and move each atom to its cluster."""
        residuals = {each: self._residuals(each)[0].transpose(0, 1) for each in self.responses}
        for response in self.responses:
            for weight in (response.offsets, getattr(response, "details", response.offsets)):
                weight[:] = weight[:, :1].clone()
            # One atom needed wide noise to cover units that will now have their own.
            for weight in (response.offsets, response.common, *_tables(response)):
                weight[..., response.decode.width].clamp_(max=0)
        for gate in self.gates:
            # A variable with several causes is left to the first, or each would explain all of it.
            own = [each for each in self.responses if each.equation.causes[0] == gate.site]
            noise = 0.01 * torch.randn(self.count, 1, generator=self.generator).to(self.device)
            # One level of a discrete response, such as a treatment's at one instrument, does not show its type.
            whole = [at for at in own if residuals[at].shape[1] > 1 or not (at.column.discrete and at.equation.axes)]
            shown = whole if any(residuals[each].shape[1] > 1 for each in own) else own
            scaled = (residuals[at].flatten(1) * (1.0 if at.column.name in self.named else ASIDE) for at in shown)
            points = torch.cat([noise, *scaled], 1)
            centres = points[torch.randint(self.count, gate.logits.shape, generator=self.generator).to(self.device)]
            for _ in range(CLUSTERING_ROUNDS):
                atom = torch.cdist(points, centres).argmin(1)
                members = torch.nn.functional.one_hot(atom, len(centres)).float()
                sizes = members.sum(0)[:, None]
                centres = (members.T @ points + 1e-3 * centres) / (sizes + 1e-3)
            self.atoms[gate.site], gate.logits[:] = atom, (sizes[:, 0] + 0.5).log()
            for response in own:
                means = members.T @ residuals[response].mean(1) / sizes.clamp(min=1)
                response.offsets[0, :, : means.shape[1]] += means
                response.offsets[0, :, -2] -= 1.0  # a cluster is tighter than the whole
        for response in self.responses:
            if _tables(response) and not any(axis.steps for axis in response.equation.axes):
                # An extreme value can be further off than gradient steps go, so each knot moves to its units' mean.
                with torch.enable_grad():
                    left, location = self._residuals(response)
                    pulls, counts = (
                        torch.autograd.grad(location, response.details, each, retain_graph=True)[0]
                        for each in (left.detach(), torch.ones_like(left))
                    )
                size = response.decode.width
                response.details[..., :size] += (pulls / (counts + 1))[..., :size] / len(response.details)

    def _residuals(self, response: ResponseNet) -> tuple[torch.Tensor, torch.Tensor]:
        """By world and unit, with the locations that they are measured from."""
        values, atoms = self.seen[response][0], [self.atoms[site] for site in response.equation.causes]
        location, _ = response.location_and_scale(response.weights(atoms, values), values)
        return encode(response.column, values[response.column.name]) - location, location

    def fit(self) -> Generator[None]:
        for response in self.responses:
            response.offsets.data.zero_()
        self._maximise(torch.optim.Adam(self.weights, 2 * RATE, foreach=True), COMMON_STEPS, gated=False)
        self._cluster()
        optimiser = torch.optim.Adam(self.weights, RATE, foreach=True)
        for turn in range(ROUNDS):
            yield
            optimiser.param_groups[0]["lr"] = RATE * (LAST_RATE / RATE) ** (turn / (ROUNDS - 1))
            if turn:
                self._draw_atoms()
            self._maximise(optimiser, STEPS)


def _tables(response: ResponseNet) -> list[torch.Tensor]:
    """The atoms' own weights at each knot, if they have any."""
    return [response.details] if response.equation.family == "free" and response.equation.axes else []
