"""Contract tests that need Ray. test_agent_contracts.py runs this file inside a guarded Ray process."""

import pytest

from porelab import expand_job
from porelab.core.specs.process import AGENTS
from porelab.launch.sweep.private_ray import NodeAllocation, start_ray
from tests.contracts.snapshots import assert_matches_snapshot
from tests.contracts.stores import NEURAL_AGENTS, assert_run_resumes, execute_and_describe_run
from tests.helpers import write_job


@pytest.fixture(scope="module", autouse=True)
def ray_cluster():
    start_ray(NodeAllocation(cpus=1, gpus=0, memory_bytes=2**32))


@pytest.mark.parametrize("agent", NEURAL_AGENTS)
def test_interrupted_agent_resumes_from_its_checkpoint(released_project, agent):
    assert_run_resumes(released_project, agent)


# RLlib's baselines store neither weights nor a state.
@pytest.mark.parametrize("agent", [name for name in AGENTS if not name.startswith("stock-")])
def test_agent_run_keeps_its_stored_names(tmp_path, store, agent):
    # Adam has a state only after the first update: after the warm-up steps, or after PPO's first rollout.
    job_path = write_job(tmp_path, {"kind": "agent", "agent": agent, "episodes": 50 if agent == "ppo" else 3})
    (run,) = expand_job(job_path, store).runs
    assert_matches_snapshot(f"agents/{agent}", execute_and_describe_run(run, store))
