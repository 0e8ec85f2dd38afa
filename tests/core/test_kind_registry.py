"""The extension point for kinds of run."""

import json
import os
import subprocess
import sys

from tests.helpers import REPOSITORY, write_job

PACKAGE_SOURCE = """
from typing import Literal

from porelab.core.specs.base import Spec


class SquareSpec(Spec):
    result_table = "scalars"

    kind: Literal["square"] = "square"
    base: int
"""
RUNNER_SOURCE = """
from porelab.core.storage.store import Progress


def compute_square(run, context):
    yield Progress(step=0, steps=1)
    context.run_directory.write_scalars([("square", run.spec.base**2, None)])
"""
# The entry precedes the other imports, as it would in KINDS: `Run` reads the registry when it is imported.
SCRIPT = """
import json

from porelab.core.kind_registry import KINDS, KindEntry

KINDS["square"] = KindEntry("squares:SquareSpec", "squares.runner:compute_square", study="squares")

from porelab import load, status
from porelab.core.storage.store import Store
from tests.helpers import run_job_in_process

job = run_job_in_process("job.toml", "results")
store = Store.from_path("results")
print(json.dumps({
    "stored_bases": [store.get_run_directory(run.id).load_run().spec.base for run in job.runs],
    "scalars": sorted(load(store, "scalars")[["kind", "value"]].to_numpy().tolist()),
    "state_counts": status("job.toml").state_counts,
}))
"""


def test_new_kind_needs_one_package_and_one_registry_entry(tmp_path, monkeypatch):
    package_directory = tmp_path / "squares"
    package_directory.mkdir()
    (package_directory / "__init__.py").write_text(PACKAGE_SOURCE)
    (package_directory / "runner.py").write_text(RUNNER_SOURCE)
    write_job(tmp_path, {"kind": "square", "grid.base": [3, 4]})
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY), prepend=os.pathsep)

    result = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {
        "stored_bases": [3, 4],
        "scalars": [["square", 9], ["square", 16]],
        "state_counts": {"done": 2},
    }
