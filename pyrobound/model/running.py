"""One run of a Pyro model under a tape, which leaves nothing behind."""

from __future__ import annotations

import contextlib
import math
import random
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample

from pyrobound.model.arguments import Input
from pyrobound.model.errors import TooFewRows, Unreadable, overridden
from pyrobound.model.operations import counts_levels
from pyrobound.model.statements import CallTracer, SampleCall
from pyrobound.model.tape import LOOPED_ROWS, Escape, Tape, TapedTensor, ancestry, caller, tensors_in

# A support with more values than this is a count, whose observed range says more.
MOST_LEVELS = 1000
# In these families, a component is its own location plus noise that does not depend on the other locations.
LOCATION_FAMILIES = (
    torch.distributions.MultivariateNormal,
    torch.distributions.LowRankMultivariateNormal,
    dist.MultivariateStudentT,
    torch.distributions.Normal,
    torch.distributions.StudentT,
)


@dataclass(frozen=True, eq=False)
class Site:
    """A statement of the model. `kind` is "sample", "deterministic", "factor" or "param".

    `step` holds its value and `reads` all that its distribution was computed from. `given` is its `obs=`. `plates`
    holds the vectorised plates, and `in_loop` tells of a sequential one. A `shared` site is a module's attribute that a
    plate stretched over the rows. `dims` gives each plate's dimension of the value, where it has one. A location
    family's reads are also given in two parts, `location` and `dispersion`. `scale` is that of `poutine.scale`.
    """

    name: str
    kind: str
    step: TapedTensor
    reads: tuple[TapedTensor, ...] = ()
    formula: int = 0
    given: TapedTensor | None = None
    plates: tuple[tuple[str, int], ...] = ()
    in_loop: bool = False
    shared: bool = False
    support: tuple = ()
    constraint: Any = None
    dims: Mapping[str, int] = field(default_factory=dict)
    location: tuple[TapedTensor, ...] = ()
    dispersion: tuple[TapedTensor, ...] = ()
    scale: tuple[TapedTensor, ...] = ()


@dataclass(frozen=True)
class Run:
    """All that happened in one call of the model.

    An input's `cells` are places in `columns`. `indices` holds the indices that the plates gave out, and `batches`
    the size of each plate's minibatch, where it takes one.
    """

    sites: Sequence[Site]
    steps: Sequence[TapedTensor]
    escapes: Sequence[Escape]
    inputs: Mapping[TapedTensor, Input]
    columns: Sequence[str]
    indices: Collection[TapedTensor]
    batches: Mapping[str, int]
    overwritten: Mapping[TapedTensor, torch.Tensor]

    @property
    def counted(self) -> set[str]:
        """The input columns whose levels the model may count, or loop over."""
        steps = [each.step for each in self.escapes if not each.choices]
        steps += [step for step in self.steps if step.call and counts_levels(step.operation, step.call)]
        sources = {source for step in steps for source in ancestry(step) if source in self.inputs}
        return {column for source in sources for column in self.inputs[source].columns}


def run(
    model: Callable[..., Any],
    inputs: Sequence[Input],
    model_kwargs: Mapping[str, Any],
    answers: Mapping[int, Any],
    seed: int = 0,
    *,
    is_column: Callable[[str, torch.Tensor], bool],
    long_loop: int = 0,
    most_sites: float = math.inf,
) -> Run:
    """Call the model once, steered by `answers`.

    With any seed but 0, a finite site takes each of its values equally often, so that the rare ones show. `is_column`
    tells whether a site is conditioned on just the data's column of its name.
    """
    tape = Tape(answers, long_loop)
    columns = list(dict.fromkeys(column for each in inputs for column in each.columns))
    steps = {}
    for each in inputs:
        tensor = each.tensor.clone()
        cells = torch.tensor([columns.index(column) for column in each.columns]).expand(tensor.shape).contiguous()
        steps[tape.add(TapedTensor("input", tensor, hash(each.name), cells=cells))] = each
    calls = CallTracer()
    recorder = _Recorder(tape, calls, is_column, most_sites, evenly=seed != 0)
    with undisturbed(seed):
        with pyro.poutine.block(), recorder, tape, calls.tracing():
            model(**{each.name: step.tensor for step, each in steps.items()}, **model_kwargs)
        for generator in calls.generators_used():
            raise Unreadable(
                f"The model draws from {generator}, which may be a hidden cause of any site, and cannot be followed. "
                "Draw it with pyro.sample."
            )
    _refuse_overrides(calls.returned, recorder.reached)
    batches = recorder.batches | ({"": LOOPED_ROWS} if tape.cut_a_loop else {})
    return Run(recorder.sites, tape.steps, tape.escapes, steps, columns, recorder.indices, batches, tape.overwritten)


def _refuse_overrides(returned: Sequence[tuple[SampleCall, Any]], reached: Mapping[SampleCall, TapedTensor]) -> None:
    """Each statement must have reached the recorder, and have given the model the recorder's tensor."""
    for call, value in returned:
        if call not in reached:
            raise overridden(call.name, call.place, "such as poutine.block hides")
        if value is not reached[call].tensor:
            raise overridden(call.name, call.place, "such as poutine.do overrides")


@contextlib.contextmanager
def undisturbed(seed: int) -> Iterator[None]:
    states = random.getstate(), np.random.get_state(legacy=False)
    store = pyro.get_param_store()
    # Values drawn from a vague prior need not be valid ones, and only their path matters.
    lenient = pyro.settings.context(
        validate_distributions_pyro=False, validate_distributions_torch=False, validate_poutine=False
    )
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices), store.scope(store.get_state()), lenient, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


class _Recorder(Messenger):
    """Gives each site a tensor of its own, and notes what the site read."""

    def __init__(
        self,
        tape: Tape,
        calls: CallTracer,
        is_column: Callable[[str, torch.Tensor], bool],
        most_sites: float,
        evenly: bool,
    ) -> None:
        super().__init__()
        self.calls, self.is_column = calls, is_column
        self.reached: dict[SampleCall, TapedTensor] = {}
        self.tape, self.most_sites, self.evenly = tape, most_sites, evenly
        self.sites: list[Site] = []
        self.names: set[str] = set()
        self.params: dict[str, TapedTensor] = {}
        self.indices: set[TapedTensor] = set()
        self.batches: dict[str, int] = {}

    def _pyro_post_param(self, msg: Any) -> None:
        name, value = msg["name"], msg["value"]
        if not isinstance(value, torch.Tensor):
            return
        with self.tape.paused():
            if name in self.params:
                self.tape.add(TapedTensor("alias", value, hash(name), (self.params[name],)))
            else:
                self.params[name] = self.tape.add(TapedTensor("site", value, hash(name), place=caller()[0]))
                self.sites.append(Site(name, "param", self.params[name]))

    def _pyro_sample(self, msg: Any) -> None:
        with self.tape.paused():
            if site_is_subsample(msg):
                self._batch(msg)
            else:
                self._site(msg)

    def _pyro_intervene(self, msg: Any) -> None:
        """ChiRho's `intervene`, which a model can also call on a value that is no site."""
        if any(action is not None for action in (*msg["args"][1:], msg["kwargs"].get("act"))):
            raise overridden(msg["name"], caller()[0], "such as ChiRho's do or intervene overrides")

    def _batch(self, msg: Any) -> None:
        self.tape.note_sizes([msg["fn"].size, msg["fn"].subsample_size])
        if msg["value"] is None:
            size = msg["fn"].size
            batch = size if msg["fn"].subsample_size is None else msg["fn"].subsample_size
            if batch > size:
                raise TooFewRows(msg["name"], batch)
            # The first rows, in order, so that a loop names the same sites in every run.
            msg["value"] = self.tape.add(TapedTensor("arange", torch.arange(batch), 0, place=caller()[0])).tensor
        if isinstance(msg["value"], torch.Tensor):
            self.indices.add(self.tape.step_of(msg["value"]))
        if len(msg["value"]) < msg["fn"].size:
            self.batches[msg["name"]] = len(msg["value"])

    def _site(self, msg: Any) -> None:
        name, distribution, tape = msg["name"], msg["fn"], self.tape
        if name in self.names:
            raise ValueError(f"The model has several sites named {name!r}. Give each a name of its own.")
        if len(self.names) >= self.most_sites:
            raise OverflowError(f"The model has more than {self.most_sites} sites.")
        self.names.add(name)
        call = self.calls.open[-1] if self.calls.open else SampleCall(name, distribution, None, caller()[0], False)
        if call.obs is not None and msg["value"] is None:
            raise overridden(name, call.place, "such as poutine.uncondition drops the obs= of")
        written = call.distribution
        kind = "factor" if isinstance(written, dist.Unit) else "sample"
        kind = "deterministic" if _is_deterministic(distribution, msg["value"], tape) else kind
        given = None if msg["value"] is None else tape.step_of(torch.as_tensor(msg["value"]))
        # A mask says which rows follow this distribution, so it is a cause like any other.
        # What the model wrote counts too, in case a handler has put another distribution in its place.
        parts = list(_parts([distribution, written], set()))
        used: list[Any] = [msg["mask"], *(type(part).__name__ if _is_distribution(part) else part for part in parts)]
        if kind == "deterministic":
            used, value = [msg["value"], [] if call.obs is msg["value"] else used], msg["value"]
        else:
            with _forgetting([part for part in parts if _is_distribution(part)]):
                value = self._draw(msg, used)
        if not isinstance(value, torch.Tensor):
            raise Unreadable(f"The site {name!r} is a {type(value).__name__}. Make it a tensor, with a site for each.")
        reads = tuple(dict.fromkeys(map(tape.step_of, tensors_in(used))))
        support = tape.levels_of(given) if given and kind == "deterministic" else _support(distribution, tape)
        if given and kind == "sample" and _is_constant(given) and self.is_column(name, value):
            given = None
        elif self.evenly and support and not given:
            value = torch.tensor(support)[torch.randint(len(support), value.shape)].to(value)
        step = tape.add(TapedTensor("site", value.detach().clone(), hash(name), place=caller()[0]))
        tape.levels[step] = support
        plates = tuple((frame.name, frame.size) for frame in msg["cond_indep_stack"] if frame.vectorized)
        in_loop = len(plates) < len(msg["cond_indep_stack"])
        stretched = step.tensor.shape != getattr(written, "shape", lambda: None)()
        locations = _locations(distribution, written)
        rest = [part for part in (msg["mask"], *parts) if all(part is not each for each in locations)]
        site = Site(
            name=name,
            kind=kind,
            step=step,
            reads=reads,
            formula=tape.formula(used),
            given=given,
            plates=plates,
            in_loop=in_loop,
            shared=call.is_attribute and stretched,
            support=support,
            constraint=_constraint(distribution),
            dims=_plate_dims(msg, value) if kind == "sample" else {},
            location=tuple(map(tape.step_of, locations)),
            dispersion=tuple(map(tape.step_of, tensors_in(rest))) if locations else (),
            scale=tuple(map(tape.step_of, tensors_in(msg["scale"]))),
        )
        self.sites.append(site)
        # By the statement, since a handler may rename its site or, as ChiRho's condition does, make it again.
        self.reached |= {each: step for each in self.calls.open if each is call or each.name == call.name}
        msg["value"], msg["done"] = step.tensor, True

    def _draw(self, msg: Any, used: list[Any]) -> Any:
        """The site's value. A distribution may reach tensors through a closure or a network, which only use reveals."""
        distribution, calls = msg["fn"], list[Any]()
        if msg["value"] is None:
            with self.tape.touching(calls):
                value = _any_value(distribution, msg["args"], msg["kwargs"])
        else:
            value = torch.as_tensor(msg["value"])
            if isinstance(distribution, torch.distributions.Distribution):
                # A plate of a fixed size must fail here, as it would in inference, if it does not fit the rows.
                np.broadcast_shapes(distribution.batch_shape + distribution.event_shape, value.shape)
            copy, failures = value.clone(), (RuntimeError, NotImplementedError, IndexError, ValueError)
            with self.tape.touching(calls):
                with contextlib.suppress(*failures):
                    distribution(*msg["args"], **msg["kwargs"])
                if not _is_built_in(distribution):
                    with contextlib.suppress(*failures):
                        distribution.log_prob(copy)
        known = {id(tensor): tensor for tensor in tensors_in(calls) if self.tape.knows(tensor)}
        used += [*known.values(), msg["args"], msg["kwargs"]]
        return value


def _any_value(distribution: Any, args: tuple, kwargs: Mapping[str, Any]) -> Any:
    """A draw from the distribution or, where it has none to give, a stand-in of the right shape."""
    try:
        return distribution(*args, **kwargs)
    except NotImplementedError:
        value = torch.distributions.transform_to(distribution.support)(torch.zeros(distribution.shape()))
        distribution.log_prob(value)
        return value
    except RuntimeError:
        # A vague prior can give a probability above 1 or an infinite rate.
        if not _is_built_in(distribution):
            raise
        return torch.zeros(
            distribution.shape(), dtype=torch.long if isinstance(distribution, dist.Categorical) else None
        )


def _is_deterministic(distribution: Any, value: Any, tape: Tape) -> bool:
    """Whether the site observes its own point mass, as `pyro.deterministic` and reparameterised sites do."""
    distribution = unwrapped(distribution)
    if not isinstance(distribution, dist.Delta) or not isinstance(value, torch.Tensor):
        return False
    point, given = tape.step_of(distribution.v), tape.step_of(value)
    return (point.origin or point) is (given.origin or given)


def _is_constant(step: TapedTensor) -> bool:
    return all(each.operation not in ("site", "input", "random") for each in ancestry(step))


def _constraint(distribution: Any) -> Any:
    with contextlib.suppress(NotImplementedError, AttributeError):
        return distribution.support
    return None


def _plate_dims(msg: Any, value: torch.Tensor) -> dict[str, int]:
    batch_rank = value.dim() - len(getattr(msg["fn"], "event_shape", ()))
    dims = {frame: batch_rank + frame.dim for frame in msg["cond_indep_stack"] if frame.vectorized}
    return {frame.name: dim for frame, dim in dims.items() if dim >= 0 and value.shape[dim] == frame.size}


def _locations(*distributions: Any) -> list[torch.Tensor]:
    """The distributions' `loc`, if all are of a location family."""
    bases = [unwrapped(each) for each in distributions]
    if all(isinstance(base, LOCATION_FAMILIES) and _is_built_in(base) for base in bases):
        return [base.loc for base in bases]
    return []


def _is_built_in(distribution: Any) -> bool:
    return _is_distribution(distribution) and type(unwrapped(distribution)).__module__.partition(".")[0] in (
        "pyro",
        "torch",
    )


def _is_distribution(value: Any) -> bool:
    return isinstance(value, torch.distributions.Distribution | torch.distributions.Transform | dist.Distribution)


def _parts(value: Any, seen: set[int]) -> Iterator[Any]:
    """A distribution, and the distributions, transforms, tensors and constants that it holds."""
    if isinstance(value, torch.Tensor | torch.Size | float | int):
        yield value
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _parts(member, seen)
    elif _is_distribution(value) and id(value) not in seen:
        seen.add(id(value))
        yield value
        yield from _parts([member for key, member in vars(value).items() if not key.startswith("_cached")], seen)


@contextlib.contextmanager
def _forgetting(distributions: list[Any]) -> Iterator[None]:
    """Drop what the distributions cache meanwhile, such as `probs`, so that the model works it out on the tape."""
    states = [dict(vars(distribution)) for distribution in distributions]
    yield
    for distribution, state in zip(distributions, states, strict=True):
        vars(distribution).clear()
        vars(distribution).update(state)


def unwrapped(distribution: Any) -> Any:
    while isinstance(distribution, dist.MaskedDistribution | torch.distributions.Independent):
        distribution = distribution.base_dist
    return distribution


def _support(distribution: Any, tape: Tape) -> tuple:
    """The values that the distribution allows, if they are few and the same for every row."""
    distribution = unwrapped(distribution)
    if not getattr(distribution, "has_enumerate_support", False) or distribution.event_shape:
        return ()
    count = getattr(distribution, "total_count", None)
    if isinstance(count, torch.Tensor) and not (
        _is_constant(tape.step_of(count)) and count.unique().numel() == 1 and count.max() < MOST_LEVELS
    ):
        return ()
    try:
        return tuple(int(level) for level in distribution.enumerate_support(expand=False).flatten().tolist())
    except NotImplementedError:
        return ()
