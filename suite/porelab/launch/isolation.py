"""Executes user code in a process that has run nothing before and runs nothing afterwards.

No reset can undo everything that user code may change, so each call gets a new process. It is forked from a
server that has imported porelab and never executes a run, which avoids the interpreter's start-up time.
"""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from porelab.launch.provenance import PACKAGE_DIRECTORY, compute_code_version, read_library_versions

EXIT_TIMEOUT_S = 30


class ProcessDiedError(Exception):
    """The forked process ended before its generator was exhausted."""


class ForkServer:
    """A server process with the given `environment`. It serves one call at a time."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.connection, server_connection = multiprocessing.Pipe()
        python_path = os.pathsep.join(filter(None, [str(PACKAGE_DIRECTORY.parent), environment.get("PYTHONPATH")]))
        with server_connection:
            descriptor = server_connection.fileno()
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve_calls; serve_calls({descriptor})"],
                env={**environment, "PYTHONPATH": python_path},
                stdin=subprocess.PIPE,
                pass_fds=[descriptor],
                process_group=0,
            )

    def iterate_call[T](self, function: Callable[..., Iterator[T]], *arguments: object) -> Generator[T]:
        """Yield the items of `function(*arguments)`, which advances in a new process only when one is requested.

        `function` and `arguments` must be picklable. Raise `ProcessDiedError` if `function` raises or is killed.
        """
        self.connection.send((function, arguments))
        while True:
            kind, value = self.connection.recv()
            if kind != "item":
                break
            try:
                yield value
            except GeneratorExit:
                self.connection.send(False)
                while self.connection.recv()[0] != "exit":
                    pass
                raise
            self.connection.send(True)
        if kind == "exit":
            raise ProcessDiedError(f"the process ended with exit code {value}")
        self.connection.recv()  # The exit message, after which the process holds no resources.

    def close(self) -> None:
        """End the server and any call in progress."""
        self.connection.close()
        self.process.communicate()


def serve_calls(descriptor: int) -> None:
    """Fork a process for each call received on the socket `descriptor`, until the client closes it."""
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    client_pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # Not torch: user code may set variables that it reads at import.
    import numpy.random  # noqa: F401
    import pandas  # noqa: F401 (Arrow imports it when it builds a table)
    import pyarrow.parquet  # noqa: F401

    import porelab.launch.execute  # noqa: F401

    # Both are cached, so the forked processes inherit the results.
    compute_code_version()
    read_library_versions()
    gc.freeze()
    while True:
        try:
            message = connection.recv()
        except (EOFError, ConnectionError):
            return
        if isinstance(message, bool):  # A reply to a process that was killed before reading it.
            continue
        if not (pid := os.fork()):
            # Returning ends the process through normal finalization, which flushes files that user code left open.
            _execute_call(connection, client_pipe, *message)
            return
        exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)  # Subprocesses that the call left running.
        with suppress(ConnectionError):
            connection.send(("exit", exit_code))


def _execute_call(
    connection: Connection, client_pipe: int, function: Callable[..., Generator[Any]], arguments: tuple[object, ...]
) -> None:
    os.setpgid(0, 0)

    def kill_group_on_client_exit() -> None:
        os.read(client_pipe, 1)  # Nothing is ever written, so this returns when the client is gone.
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=kill_group_on_client_exit, daemon=True).start()
    # Other start methods import a function's module by name, and user modules are not on `sys.path`.
    multiprocessing.set_start_method("fork")
    items = function(*arguments)
    try:
        for item in items:
            connection.send(("item", item))
            if not connection.recv():
                break
        else:
            connection.send(("end", None))
    finally:
        # A non-daemon thread would otherwise keep the process alive.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(EXIT_TIMEOUT_S)
        items.close()
