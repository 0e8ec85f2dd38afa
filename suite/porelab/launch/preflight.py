"""Checks of the store and of each run kind's prerequisites, made before a job starts."""

import os
import pkgutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing

from porelab.core.errors import InputError
from porelab.core.jobs import Job
from porelab.core.kind_registry import KINDS
from porelab.core.runs import Run
from porelab.core.storage.store import Store
from porelab.launch.isolation import ForkServer, ProcessDiedError


def run_preflight_checks(job: Job, store: Store, runs: Iterable[Run]) -> None:
    """Create `store`, and call the preflight function of each kind among `runs`. Raise `InputError` if either fails."""
    try:
        store.root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"The store {store.root} cannot be created: {error.strerror}. Choose another --store."
        ) from None
    if not os.access(store.root, os.W_OK):
        raise InputError(f"The store {store.root} is read-only. Choose another --store.")
    groups: dict[tuple[str, str | None], list[Run]] = defaultdict(list)
    for run in [*runs, *(job.search.corners if job.search else ())]:
        if preflight := KINDS[run.spec.kind].preflight:
            user_code_digest = run.sources[run.spec.user_code[0]].digest if run.spec.user_code else None
            groups[preflight, user_code_digest].append(run)
    for (preflight, user_code_digest), group in groups.items():
        call_preflight = _call_preflight_in_subprocess if user_code_digest else _call_preflight
        if error_messages := list(call_preflight(preflight, group, store)):
            raise InputError(error_messages[0])


def _call_preflight(preflight: str, runs: list[Run], store: Store) -> Iterator[str]:
    """Yield an error message if the function with the import string `preflight` rejects `runs`."""
    try:
        pkgutil.resolve_name(preflight)(runs, store)
    except InputError as error:
        yield str(error)


def _call_preflight_in_subprocess(preflight: str, runs: list[Run], store: Store) -> Iterator[str]:
    """Keep user code out of this process, because every run of the job inherits its environment."""
    with closing(ForkServer(os.environ)) as server:
        try:
            yield from list(server.iterate_call(_call_preflight, preflight, runs, store))
        except ProcessDiedError as error:
            assert runs[0].spec.user_code
            key, reference = runs[0].spec.user_code
            yield f"The {key} {reference} does not work: {error}."
