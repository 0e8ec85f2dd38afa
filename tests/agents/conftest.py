"""Runs the selected tests of inside_ray.py in one guarded child process, and reports each under its own name."""

import os
from pathlib import Path
from xml.etree import ElementTree

import pytest

from porelab.launch.sweep.private_ray import RAY_DIRECTORY_VARIABLE, NodeAllocation, RayProcess, start_ray

RAY_TEST_FILE = Path(__file__).with_name("inside_ray.py")
IS_RAY_PROCESS = RAY_DIRECTORY_VARIABLE in os.environ


def pytest_collect_file(file_path, parent):
    # pytest itself collects a file that is named on the command line.
    if file_path == RAY_TEST_FILE and not parent.session.isinitpath(file_path):
        return pytest.Module.from_parent(parent, path=file_path)
    return None


@pytest.fixture(scope="session")
def guarded_ray():
    import torch

    start_ray(NodeAllocation(cpus=1, gpus=0, memory_bytes=2**32))
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def child_results(request, tmp_path_factory):
    """The child's JUnit test cases by name, and its output."""
    report_path = tmp_path_factory.mktemp("ray") / "junit.xml"
    node_ids = [f"{item.path}::{item.name}" for item in request.session.items if item.path == RAY_TEST_FILE]
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={report_path}"]
    with RayProcess(["-m", "pytest", *node_ids, *options]) as child:
        output = child.process.stdout.read().decode() + child.read_log_tail()
    assert report_path.exists(), output
    return {case.get("name"): case for case in ElementTree.parse(report_path).iter("testcase")}, output


@pytest.fixture(autouse=True)
def child_result(request):
    if request.path == RAY_TEST_FILE:
        return request.getfixturevalue("guarded_ray" if IS_RAY_PROCESS else "child_results")
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Outside the child, a test's outcome in the child replaces the call."""
    if IS_RAY_PROCESS or pyfuncitem.path != RAY_TEST_FILE:
        return None
    cases_by_name, output = pyfuncitem.funcargs["child_result"]
    if pyfuncitem.name not in cases_by_name:
        pytest.fail(f"The child process did not run this test:\n{output}", pytrace=False)
    for element in cases_by_name[pyfuncitem.name]:
        if element.tag in ("failure", "error", "skipped"):
            pytest.fail(f"{element.tag}: {element.get('message')}\n{element.text}", pytrace=False)
    return True
