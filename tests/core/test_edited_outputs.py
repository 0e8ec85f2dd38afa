"""Each command that writes files keeps the user's edits."""

import csv
import shutil

import pytest

from porelab import annotate, pores, simulate
from porelab.core.output_directory import BACKUP_DIRECTORY
from porelab.imaging.annotation.batch import ANNOTATE_MANIFEST_NAME
from porelab.imaging.datasets.loading import open_dataset
from porelab.imaging.datasets.review import read_review_statuses
from porelab.imaging.simulation.registry import BUILT_IN_SIMULATORS, SIMULATE_MANIFEST_NAME, Simulator
from tests.helpers import REPOSITORY, generate_spots, save_image

WHOLE_IMAGE = {"coupons_from": "whole-image"}


@pytest.fixture(autouse=True)
def input_directory(tmp_path, monkeypatch):
    shutil.copytree(REPOSITORY / "tests" / "fixtures" / "store-1", tmp_path, dirs_exist_ok=True)
    small_simulator = Simulator("plate", generate_spots, {"train": 2}, 32, 1)
    monkeypatch.setitem(BUILT_IN_SIMULATORS, "simulated-elo", small_simulator)
    return tmp_path / "spots" / "images"


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("pores spots/images --pixel-size=10", "pores.csv"),
        ("predict 7ad1 spots/images", "masks/s000.png"),
        ("report", "scores.tex"),
        ("report --rows=method --columns=data --metric=f1", "*.tex"),
        ("export 7ad1", "7ad1.onnx"),
        ("annotate spots/images", "masks/s000.png"),
        ("annotate spots/images", "annotator.json"),
        ("data simulate elo", "masks/train/plate-001.png"),
        ("data check spots", "contact-sheet.png"),
        ("recommend --material=316L", "process-map-316L.png"),
    ],
)
def test_command_does_not_replace_an_edited_file(cli, tmp_path, command, name):
    assert cli(*command.split(), "--out=out").code == 0
    (path,) = (tmp_path / "out").glob(name)
    path.write_text("edited")
    result = cli(*command.split(), "--out=out")
    assert result.code == 2 and f"{path.name} was changed" in result.err
    assert path.read_text() == "edited"


def test_pores_keeps_an_edit_made_during_an_interrupted_command(cli, tmp_path, input_directory):
    def edit_and_interrupt(done_count, total_count):
        (tmp_path / "out" / "pores.csv").write_text("edited")
        raise KeyboardInterrupt

    pores(input_directory, tmp_path / "out", 10)
    with pytest.raises(KeyboardInterrupt):
        pores(input_directory, tmp_path / "out", 10, on_progress=edit_and_interrupt)
    assert cli("pores", input_directory, "--pixel-size=10", "--out=out").code == 2
    assert (tmp_path / "out" / "pores.csv").read_text() == "edited"


def test_annotate_continues_after_an_edited_mask(tmp_path, input_directory):
    annotate(input_directory, tmp_path / "out", WHOLE_IMAGE)
    save_image(tmp_path / "out" / "masks" / "s000.png", generate_spots(99)[1])
    result = annotate(input_directory, tmp_path / "out", WHOLE_IMAGE)
    assert (result.images, len(result.problems), len(read_review_statuses(tmp_path / "out"))) == (4, 1, 5)


def test_annotate_keeps_a_review_that_is_saved_while_it_runs(tmp_path, input_directory):
    review_path = tmp_path / "out" / "review.csv"

    def save_review(done_count, total_count):
        review_path.write_text("image,accept,coupons,Notes\nimages/s001.png,yes,0,checked by hand\n")

    annotate(input_directory, tmp_path / "out", on_progress=save_review)
    assert len(annotate(input_directory, tmp_path / "out").images_without_coupons) == 5
    rows = csv.DictReader(review_path.read_text(encoding="utf-8-sig").splitlines())
    assert [(row["accept"], row["Notes"]) for row in rows] == [
        ("no", ""),
        ("yes", "checked by hand"),
        *[("no", "")] * 3,
    ]


def test_annotate_backs_up_masks_in_a_directory_without_a_manifest(tmp_path, input_directory):
    output_directory = tmp_path / "out"
    annotate(input_directory, output_directory, WHOLE_IMAGE)
    (output_directory / ANNOTATE_MANIFEST_NAME).unlink()
    edited_content = save_image(output_directory / "masks" / "s000.png", generate_spots(99)[1]).read_bytes()
    assert annotate(input_directory, output_directory, WHOLE_IMAGE).problems == []
    assert [path.read_bytes() for path in (output_directory / BACKUP_DIRECTORY).rglob("*.png")] == [edited_content]
    assert len(open_dataset(str(output_directory), None).samples) == 5


def test_simulate_runs_again_after_a_kill_and_without_a_manifest(tmp_path):
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    for name in (SIMULATE_MANIFEST_NAME, ".SIMULATED.txt.0.tmp"):
        (output_directory / name).touch()
    assert simulate("elo", output_directory) == 2
    (output_directory / SIMULATE_MANIFEST_NAME).unlink()
    assert simulate("elo", output_directory) == 2
