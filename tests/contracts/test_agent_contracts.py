from pathlib import Path

import pytest

from porelab.launch.sweep.private_ray import RayProcess


@pytest.mark.slow
def test_agent_contracts_hold_inside_a_guarded_ray():
    test_path = Path(__file__).with_name("agents_inside_ray.py")
    with RayProcess(["-m", "pytest", str(test_path), "-q", "--tb=short", "-p", "no:cacheprovider"]) as child:
        output = child.process.stdout.read().decode()
        assert child.process.wait() == 0, output + child.read_log_tail()
