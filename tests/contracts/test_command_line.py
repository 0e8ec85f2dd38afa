"""Commands, flags, `--json` keys, and the files and columns that commands write."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from typer.main import get_command

from porelab.cli.main import app
from tests.contracts.snapshots import assert_matches_snapshot
from tests.contracts.stores import get_finished_run_id

SEGMENT_RUN_ID = get_finished_run_id("segment", "usamnet")
POINT_OPTIONS = "--power 200 --speed 800 --spot 80 --hatch 100 --layer 30"
# Each value is a command line and its expected exit code.
JSON_COMMANDS = {
    "run": ("run finished.toml", 0),
    "plan": ("plan interrupted.toml --site generic", 0),
    "submit": ("submit interrupted.toml --site generic --dry-run", 0),
    "status": ("status", 1),
    "cancel": ("cancel submitted.toml", 0),
    "report_pivot": ("report --rows method --columns data --metric f1 --out output", 0),
    "collect": ("collect", 0),
    "doctor": ("doctor", 0),
    "pores": ("pores spots/images --pixel-size 10 --out output", 0),
    "predict": (f"predict {SEGMENT_RUN_ID} spots/images --pixel-size 10 --out output", 0),
    "predict_without_pixel_size": (f"predict {SEGMENT_RUN_ID} spots/images --out output", 0),
    "annotate": ("annotate spots/images --pixel-size 25 --set coupons_from=whole-image --out output", 0),
    "data_check": ("data check duplicated --out output", 0),
    "meltpool_point": (f"meltpool --material 316L {POINT_OPTIONS}", 0),
    "meltpool_table": ("meltpool tracks.csv --material 316L", 0),
    "recommend": ("recommend --material 316L --out output", 0),
}


@pytest.fixture
def command_inputs(released_project):
    """Add a data directory with a duplicate image, and tables of simulated tracks and densities."""
    shutil.copytree("spots", "duplicated")
    for subdirectory in ("images", "masks"):
        shutil.copy(f"spots/{subdirectory}/s000.png", f"duplicated/{subdirectory}/s005.png")
    samples = np.random.default_rng(0).uniform([100, 300, 50], [400, 1500, 150], (60, 3))
    points = pd.DataFrame(samples, columns=["power_w", "speed_mm_s", "hatch_um"]).assign(spot_um=80, layer_um=30)
    measurements = {"measured_width_um": 100, "measured_depth_um": [30, 200], "measured_balling": 0}
    points.head(2).assign(**measurements).to_csv("tracks.csv", index=False)
    points.assign(source=points.index // 6, density=100 - points["hatch_um"] / 50).to_csv("densities.csv", index=False)


def describe_commands(command, path="porelab"):
    """Map each command path to its positional arguments in order, and to its flags."""
    arguments, flags = [], {}
    for parameter in command.params:
        description = "required" if parameter.required else f"default={parameter.default}"
        if parameter.multiple or parameter.nargs == -1:
            description += " repeatable"
        if parameter.param_type_name == "argument":
            arguments.append(f"{parameter.metavar} {description}")
        else:
            flags[" ".join([*parameter.opts, *parameter.secondary_opts])] = description
    descriptions = {path: {"arguments": arguments, "flags": flags}}
    for name, subcommand in getattr(command, "commands", {}).items():
        descriptions |= describe_commands(subcommand, f"{path} {name}")
    return descriptions


def collect_key_paths(value, path=""):
    """Return the path of every leaf in the JSON `value`, with `[]` for a list's items."""
    if isinstance(value, dict) and value:
        return {leaf for key, child in value.items() for leaf in collect_key_paths(child, f"{path}.{key}")}
    if isinstance(value, list):
        return {leaf for child in value or [None] for leaf in collect_key_paths(child, f"{path}[]")}
    return {path}


def describe_output_files(output_directory):
    """Map each file to its columns, which are empty unless it is a table."""
    readers = {".csv": pd.read_csv, ".parquet": pd.read_parquet}
    return {
        path.relative_to(output_directory).as_posix(): list(readers[path.suffix](path))
        if path.suffix in readers
        else []
        for path in output_directory.rglob("*")
        if path.is_file()
    }


def run_json_command(cli, command_line, expected_exit_code=0):
    result = cli(*command_line.split(), "--json")
    assert result.code == expected_exit_code, result.err
    return json.loads(result.out)


def test_commands_keep_their_flags_and_argument_order():
    assert_matches_snapshot("cli/commands", describe_commands(get_command(app)))


@pytest.mark.parametrize("case_name", JSON_COMMANDS)
def test_command_keeps_its_json_keys_and_output_files(cli, command_inputs, case_name):
    key_paths = sorted(collect_key_paths(run_json_command(cli, *JSON_COMMANDS[case_name])))
    assert_matches_snapshot(f"cli/{case_name}", {"json": key_paths, "files": describe_output_files(Path("output"))})


def test_meltpool_keeps_its_csv_columns(cli, command_inputs):
    header = cli("meltpool", "tracks.csv", "--material=316L").out.splitlines()[0]
    assert_matches_snapshot("cli/meltpool_csv", header.split(","))


@pytest.mark.slow
def test_recommend_keeps_its_density_keys(cli, command_inputs):
    output = run_json_command(cli, "recommend --material 316L --densities densities.csv")
    assert_matches_snapshot("cli/recommend_density", sorted(collect_key_paths(output["density"])))


@pytest.mark.slow
def test_export_keeps_its_json_keys_and_onnx_names(cli, released_project):
    output = run_json_command(cli, f"export {SEGMENT_RUN_ID} --out model.onnx")
    model = onnx.load("model.onnx")
    description = {
        "json": sorted(collect_key_paths(output)),
        "inputs": [tensor.name for tensor in model.graph.input],
        "outputs": [tensor.name for tensor in model.graph.output],
        "metadata": sorted(entry.key for entry in model.metadata_props),
    }
    assert_matches_snapshot("cli/export", description)


@pytest.mark.slow
def test_report_of_recorded_results_keeps_its_table_and_figure_names(recorded_report):
    names = {
        "tables": sorted(path.stem for path in recorded_report.glob("*.tex")),
        "figures": sorted(path.stem for path in recorded_report.glob("figures/*.png")),
    }
    assert_matches_snapshot("report/recorded_results", names)
