"""The `pyro.sample` statements of a run as the model wrote them, whatever handlers do with their messages.

A handler can stop a message before any outer handler sees it, or replace a value after the last one has. Only the call
itself shows both, so this follows Python's calls. They also show the random generators that the model's code can reach.
"""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import BuiltinMethodType, CodeType, FrameType, MethodType
from typing import Any

import numpy as np
import pyro
from pyro.nn import PyroModule

from pyrobound.model.tape import caller, is_library

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


@dataclass(frozen=True, eq=False)
class SampleCall:
    """The arguments of one call, before any plate or handler. `is_attribute` tells of a `PyroSample`."""

    name: str
    distribution: Any
    obs: Any
    place: str
    is_attribute: bool


class CallTracer:
    """`open` holds the calls under way, and `returned` each finished one with the value that the model received."""

    def __init__(self) -> None:
        self.open: list[SampleCall] = []
        self.returned: list[tuple[SampleCall, Any]] = []
        self._seen: dict[int, CodeType] = {}
        self._imports = 0
        self._generators: dict[int, tuple[str, Any, bytes]] = {}
        self._entropy = False
        self._watch("Python's random module", random)
        self._watch("numpy.random", np.random)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        before = sys.gettrace()
        sys.settrace(self._called)
        try:
            yield
        finally:
            sys.settrace(before)

    def generators_used(self) -> list[str]:
        """The sources of randomness outside torch that were drawn from."""
        used = [label for label, generator, state in self._generators.values() if _state(generator) != state]
        return used + ["a random generator that it makes"] * self._entropy

    def _called(self, frame: FrameType, event: str, value: Any) -> Callable[..., Any] | None:
        code = frame.f_code
        if code is pyro.sample.__code__:
            given, outer = frame.f_locals, frame.f_back
            is_attribute = outer is not None and outer.f_code is PyroModule.__getattr__.__code__
            self.open.append(SampleCall(given["name"], given["fn"], given["obs"], caller()[0], is_attribute))
            frame.f_trace_lines = False
            return self._returning
        if code.co_name == "<module>":
            # What a library does as it is first imported is no part of the model.
            self._imports, frame.f_trace_lines = self._imports + 1, False
            return self._imported
        if not self._imports and id(code) not in self._seen:
            self._seen[id(code)] = code
            # NumPy seeds a new generator through this.
            self._entropy |= code is random.SystemRandom.getrandbits.__code__
            if not is_library(frame):
                self._find_generators(frame)
        return None

    def _returning(self, frame: FrameType, event: str, value: Any) -> Callable[..., Any]:
        if event == "return":
            self.returned.append((self.open.pop(), value))
        return self._returning

    def _imported(self, frame: FrameType, event: str, value: Any) -> Callable[..., Any]:
        self._imports -= event == "return"
        return self._imported

    def _find_generators(self, frame: FrameType) -> None:
        """Among a function's arguments, closure and globals, and the attributes or items of those that it names."""
        code = frame.f_code
        names = [name for name in (*code.co_names, *code.co_consts) if isinstance(name, str)]
        reached = {name: frame.f_globals[name] for name in names if name in frame.f_globals} | dict(frame.f_locals)
        for name, value in reached.items():
            held = _members(value)
            for each in (value, *(held[key] for key in names if key in held)):
                generator = each.__self__ if type(each) in (MethodType, BuiltinMethodType) else each
                if issubclass(type(generator), GENERATORS) and type(generator) is not random.SystemRandom:
                    self._watch(f"a random generator of its own, in {name!r}", generator)

    def _watch(self, label: str, generator: Any) -> None:
        if id(generator) not in self._generators:
            self._generators[id(generator)] = label, generator, _state(generator)


def _members(value: Any) -> Mapping[str, Any]:
    """An object's attributes, without running any of its code: it may be only half made."""
    with contextlib.suppress(AttributeError):
        return value if type(value) is dict else object.__getattribute__(value, "__dict__")
    return {}


def _state(generator: Any) -> bytes:
    if generator is random or isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    return pickle.dumps(np.random.get_state(legacy=False) if generator is np.random else generator)
