"""Benchmark of the launcher's overhead per run, against submitit and Tune with their defaults."""

import argparse
import tempfile
import time
from pathlib import Path

from processes import PORELAB_COMMAND, measure_process

from porelab.launch.sweep.allocation import detect_allocation
from porelab.launch.sweep.private_ray import RayProcess, require_private_directory, start_ray


def run_default_tune(trial_count: int) -> int:
    """Run `trial_count` empty trials with Tune's defaults, and return the number of results."""
    # Tune would otherwise call a bare `ray.init()`, which contacts the cloud metadata address.
    start_ray(detect_allocation(use_gpus=False))
    from ray import tune

    search_space = {"seed": tune.grid_search(list(range(trial_count)))}
    run_config = tune.RunConfig(storage_path=str(require_private_directory() / "tune"))
    return len(
        tune.Tuner(lambda config: {"seed": config["seed"]}, param_space=search_space, run_config=run_config).fit()
    )


def run_tune_with_submitit(trial_count: int) -> None:
    """Run `run_default_tune(trial_count)` in a job of submitit's local executor."""
    import submitit

    executor = submitit.LocalExecutor(require_private_directory() / "submitit")
    executor.update_parameters(timeout_min=120)
    assert executor.submit(run_default_tune, trial_count).result() == trial_count


def benchmark_overhead(directory: Path, run_count: int, baseline_trial_count: int) -> None:
    """Print the time per empty run of `porelab run` and of submitit with Tune, working in `directory`."""
    (directory / "noop.py").write_text("def run(seed): return {'seed': seed}")
    (directory / "job.toml").write_text(
        f'seeds = {list(range(run_count))}\n[[runs]]\nkind = "custom"\nfunction = "noop.py:run"'
    )
    porelab_seconds = measure_process([*PORELAB_COMMAND, "run", "job.toml"], directory)[0]
    start = time.perf_counter()
    with RayProcess([str(Path(__file__).resolve()), f"--run-baseline={baseline_trial_count}"]) as baseline:
        assert baseline.process.wait() == 0, baseline.read_log_tail()
    baseline_seconds = time.perf_counter() - start
    print(
        f"porelab run: {porelab_seconds:.1f} s for {run_count} runs, "
        f"{porelab_seconds / run_count:.3f} s per run, start-up and table included"
    )
    print(
        f"submitit and Tune: {baseline_seconds:.1f} s for {baseline_trial_count} trials, "
        f"{baseline_seconds / baseline_trial_count:.3f} s per trial"
    )
    print(f"ratio: {baseline_seconds / baseline_trial_count / (porelab_seconds / run_count):.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--peer-trials", type=int, default=200)
    parser.add_argument("--run-baseline", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run_baseline:
        run_tune_with_submitit(options.run_baseline)
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark_overhead(Path(temporary_directory), options.runs, options.peer_trials)


if __name__ == "__main__":
    main()
