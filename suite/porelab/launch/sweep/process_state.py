"""Undoes what libraries change in an actor during a built-in run."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def restore_process_state() -> Iterator[None]:
    """On exit, restore the environment and reset the torch flags that RLlib and GPU training set globally."""
    environment = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        if torch := sys.modules.get("torch"):
            torch.backends.cudnn.deterministic = torch.backends.cudnn.benchmark = False
            if torch.are_deterministic_algorithms_enabled():  # The setter imports the compiler, which takes seconds.
                torch.use_deterministic_algorithms(False)


def release_gpu_memory() -> None:
    """Return the GPU memory that previous runs left cached, so that another process can allocate it."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
