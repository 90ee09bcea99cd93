"""Work that leaves the caller's global state as it was, and does not depend on it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import pyro
import torch
from threadpoolctl import ThreadpoolController

# Finding the libraries takes longer than a small problem does.
_thread_pools = functools.cache(ThreadpoolController)


@contextmanager
def isolated() -> Iterator[None]:
    """One thread, single precision by default, and no enclosing Pyro handler in sight.

    The networks are so small that more threads only wait for one another, and one thread gives the same sums on
    every machine.
    """
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.enter_context(_thread_pools().limit(limits=1, user_api="blas"))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(pyro.poutine.block())
        torch.set_num_threads(1)
        torch.set_default_dtype(torch.float32)
        yield
