"""The documented Python names, and the import strings that no refactoring tool follows."""

import inspect
import pkgutil
from importlib.util import find_spec

import gymnasium
import pandas as pd
import pytest

import porelab
import porelab.process
import porelab.report
from porelab.core.kind_registry import KINDS
from porelab.core.model_registry import MODELS
from porelab.core.specs.poretypes import CLASSIFIERS
from porelab.core.specs.process import AGENTS
from porelab.launch.sweep.supervisor import DRIVER_ARGUMENTS
from tests.contracts.snapshots import assert_matches_snapshot
from tests.contracts.stores import get_finished_run_id


def list_parameters(function):
    """List the parameters in order, with their kinds and defaults. A callback default is shown as `...`."""
    return [
        f"{parameter.kind.name.lower()} {name}"
        + ("" if parameter.default is parameter.empty else f"={format_default(parameter.default)}")
        for name, parameter in inspect.signature(function).parameters.items()
    ]


def format_default(value):
    return "..." if callable(value) else repr(value)


def test_exported_functions_keep_their_names_and_parameters():
    exports = {
        f"{package.__name__}.{name}": getattr(package, name)
        for package in (porelab, porelab.report)
        for name in package.__all__
    }
    # A submodule with the name of an exported function hides that function.
    assert [name for name, value in exports.items() if not callable(value)] == ["porelab.report"]
    descriptions = {
        name: list_parameters(value) if inspect.isfunction(value) else type(value).__name__
        for name, value in exports.items()
    }
    assert_matches_snapshot("python_api", descriptions)


def test_results_keep_their_documented_attributes(released_project):
    measured = porelab.pores("spots/images", "measured", pixel_size_um=2)
    predicted = porelab.predict(get_finished_run_id("segment", "usamnet"), "spots/images", "predicted")
    for result in (measured, predicted):
        assert (len(result.images), type(result.pores), result.problems) == (5, pd.DataFrame, [])
    table = porelab.report.pivot("results", rows="method", columns="data", metric="f1")
    assert_matches_snapshot("report/pivot_columns", {"text": list(table.text), "numbers": list(table.numbers)})


@pytest.mark.parametrize(("discrete", "action_shape"), [(False, (3,)), (True, ())])
def test_gymnasium_entry_point_builds_the_environment(discrete, action_shape):
    environment = gymnasium.make("porelab/LPBF-v0", discrete=discrete)
    assert (environment.observation_space.shape, environment.action_space.shape) == ((3,), action_shape)


def test_every_import_string_resolves():
    import_strings = [
        *(name for entry in KINDS.values() for name in (entry.runner, entry.preflight, entry.diagnostics) if name),
        *(entry.builder for entry in MODELS.values()),
        *(entry.builder for entry in CLASSIFIERS.values()),
        *(entry.builder for entry in AGENTS.values()),
        gymnasium.spec("porelab/LPBF-v0").entry_point,
    ]
    assert [name for name in import_strings if not callable(pkgutil.resolve_name(name))] == []
    assert find_spec(DRIVER_ARGUMENTS[-1])
