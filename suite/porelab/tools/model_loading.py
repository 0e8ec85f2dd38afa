"""Load the trained segmentation networks of a run, for `predict` and `export`."""

from pathlib import Path

from porelab.core.errors import InputError, RunError
from porelab.core.runs import Run
from porelab.core.storage.store import Store, load_finished_run
from porelab.segmentation.models.base import SegmentationNetwork
from porelab.segmentation.network_loading import load_trained_network

SEGMENTATION_RUN_KINDS = ("segment", "evaluate", "ensemble")


def load_run_networks(
    run: str | Path, store: str | Path | Store, code: str | Path | None
) -> tuple[Run, list[SegmentationNetwork]]:
    """Return the `segment` run behind `run` and its network; for an ensemble, the first member and all networks.

    Raise `InputError` if a network cannot be loaded, or if it is user-defined and `code`, its Python file, is None.
    """
    requested_run, run_directory = load_finished_run(run, store, SEGMENTATION_RUN_KINDS)
    parent_ids = [] if requested_run.spec.kind == "segment" else requested_run.parents
    parents = [
        load_finished_run(run_directory.path.with_name(parent_id), store, ("segment",)) for parent_id in parent_ids
    ]
    members = parents or [(requested_run, run_directory)]
    networks = []
    for member, member_directory in members:
        if source := member.sources.get("model"):
            # A store may be untrusted, so a path in it is never executed unless the user passes it as `code`.
            if code is None:
                raise InputError(f"Run {member.id} needs the code of {source.name}. Add --code {source.location}")
            relocated_source = source.model_copy(update={"location": str(Path(code).resolve())})
            member = member.model_copy(update={"sources": member.sources | {"model": relocated_source}})
        try:
            networks.append(load_trained_network(member_directory, member)[1])
        except RunError as error:
            raise InputError(str(error)) from None
    return members[0][0], networks
