"""Property tests of job expansion, and rejection of oversized input under a memory limit."""

import resource

from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from porelab import expand_job
from tests.helpers import run_porelab, write_job

AXES = st.fixed_dictionaries(
    {},
    optional={
        "epochs": st.lists(st.integers(1, 4), min_size=1, max_size=3),
        "threshold": st.lists(st.sampled_from([0.3, 0.5, 0.7]), min_size=1, max_size=3),
        "model": st.lists(st.sampled_from(["usamnet", "unet", "se-unet"]), min_size=1, max_size=3),
    },
)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(AXES, st.sets(st.integers(0, 9), min_size=1, max_size=3))
def test_grid_expands_to_the_same_runs_as_explicit_blocks(tmp_path_factory, axes, seeds):
    directory = tmp_path_factory.mktemp("grid")

    def expand_runs(*blocks, **job_keys):
        return expand_job(
            write_job(directory, *({"kind": "segment"} | block for block in blocks), **job_keys), directory
        ).runs

    grid_runs = expand_runs({f"grid.{key}": values for key, values in axes.items()}, seeds=sorted(seeds))
    points = [{}]
    for key, values in reversed(axes.items()):
        points = [point | {key: value} for point in points for value in set(values)]
    explicit_runs = expand_runs(
        *(point | {"batch_size": 16} for point in points), seeds=sorted(seeds, reverse=True), name="other"
    )
    assert len(grid_runs) == len(points) * len(seeds) and len({run.config_id for run in grid_runs}) == len(points)
    assert {run.id for run in grid_runs} == {run.id for run in explicit_runs}


def limit_memory_to_1_gb():
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))


def test_oversized_grid_and_image_are_rejected_within_1_gb(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Each thread reserves memory.
    axes = {f"grid.{key}": list(range(2, 302)) for key in ("epochs", "width", "batch_size")}
    result = run_porelab(
        "plan", write_job(tmp_path, {"kind": "segment"} | axes), cwd=tmp_path, preexec_fn=limit_memory_to_1_gb
    )
    assert result.returncode == 2 and "27,000,000 runs" in result.stderr
    Image.new("1", (22_000, 22_000)).save(tmp_path / "huge.png", compress_level=1)
    result = run_porelab(
        "pores", "huge.png", "--pixel-size=1", "--out=out", cwd=tmp_path, preexec_fn=limit_memory_to_1_gb
    )
    assert result.returncode == 2 and "more than 450,000,000 pixels" in result.stderr
