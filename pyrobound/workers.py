"""The large pieces of one search, such as a fit or a block of predictions, here or on an executor's workers.

A piece is a function of its arguments alone, and is cut the same way with or without workers. So the numbers agree.
"""

from __future__ import annotations

import concurrent.futures as futures
import functools
import os
import threading
import time
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from pyrobound.deadline import DEADLINE, OutOfTime, check_deadline, until
from pyrobound.isolation import isolated

T = TypeVar("T")

# With fewer rows, a piece takes about as long to send as to do.
FEWEST_ROWS = 20_000

_executor = ContextVar[futures.Executor | None]("executor", default=None)
_submitted = ContextVar[weakref.WeakSet[futures.Future[Any]]]("submitted")
# With a process id, this tells a process from those of other machines.
_IMPORT = uuid.uuid4()


@contextmanager
def on_workers(executor: futures.Executor | None) -> Iterator[None]:
    """Tasks go to this executor. Those that have not started by the end are withdrawn."""
    first, second = _executor.set(executor), _submitted.set(weakref.WeakSet())
    try:
        yield
    finally:
        for future in list(_submitted.get()):
            future.cancel()
        _executor.reset(first)
        _submitted.reset(second)


class Task(Generic[T]):
    """A call that works on this many rows. It starts at once, and `result` waits for it."""

    def __init__(self, rows: int, function: Callable[..., T], *arguments: Any) -> None:
        self._call: Callable[[], T] | None = functools.partial(function, *arguments)
        self._future: futures.Future[T] | None = None
        if (executor := _executor.get()) is None or rows < FEWEST_ROWS:
            self.result()
            return
        try:
            with warnings.catch_warnings():
                # Dask's advice on large tasks is for data that are sent again and again, which a piece's are not.
                warnings.filterwarnings("ignore", "Sending large graph", UserWarning)
                self._future = executor.submit(_run, self._call, DEADLINE.get(), (_IMPORT, os.getpid()))
            _submitted.get().add(self._future)
        except futures.BrokenExecutor as error:
            _give_up(error)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_future": None}

    def result(self) -> T:
        """What a worker did not finish is done here."""
        if self._future is not None:
            future, self._future = self._future, None
            try:
                self._value = future.result(min(DEADLINE.get() - time.time(), threading.TIMEOUT_MAX))
                self._call = None
            except futures.BrokenExecutor as error:
                _give_up(error)
            except (futures.CancelledError, TimeoutError, OutOfTime):
                future.cancel()
        if self._call is not None:
            check_deadline()
            self._value, self._call = self._call(), None
        return self._value


def _give_up(error: futures.BrokenExecutor) -> None:
    if _executor.get() is not None:
        _executor.set(None)
        warnings.warn(f"The executor broke, so the rest of the search runs here: {error}", stacklevel=2)


def _run(call: Callable[[], T], deadline: float, sender: tuple[uuid.UUID, int]) -> T:
    """A worker submits nothing further. In the sender's own process, the sender holds the isolation meanwhile."""
    with nullcontext() if sender == (_IMPORT, os.getpid()) else isolated(), on_workers(None), until(deadline):
        return call()
