"""The main module of the supervisor's `RayProcess`: runs a sweep, or joins one as a worker node."""

import os
import sys
import threading

from porelab.launch.sweep.messages import SHUTDOWN_COMMAND, SweepEvent, SweepRequest
from porelab.launch.sweep.private_ray import NodeAllocation, exit_orphaned_session, join_ray


def main(role: str, *arguments: str) -> None:
    """Run as `role`, which is "sweep", or "join" with the head address in `arguments`.

    The first line of standard input is the `SweepRequest` or the `NodeAllocation`, respectively.
    """
    # Reserve the standard output pipe for events, and redirect library output to the log.
    event_pipe = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    command_pipe = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    first_line = command_pipe.readline()
    shutdown_requested = threading.Event()

    def read_commands() -> None:
        for line in command_pipe:
            if line.strip() == SHUTDOWN_COMMAND:
                shutdown_requested.set()
        exit_orphaned_session()

    def emit_event(event: SweepEvent) -> None:
        try:
            event_pipe.write(event.model_dump_json(exclude_defaults=True) + "\n")
        except BrokenPipeError:
            exit_orphaned_session()

    threading.Thread(target=read_commands, daemon=True).start()
    if role == "join":
        join_ray(arguments[0], NodeAllocation.model_validate_json(first_line))
        return

    from porelab.launch.execute import format_failure_cause
    from porelab.launch.sweep.tuning import run_sweep

    try:
        run_sweep(SweepRequest.model_validate_json(first_line), emit_event, shutdown_requested)
    except Exception as error:
        while error.__cause__ and isinstance(error.__cause__, Exception):
            error = error.__cause__
        emit_event(SweepEvent(kind="error", text=format_failure_cause(error)))
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
