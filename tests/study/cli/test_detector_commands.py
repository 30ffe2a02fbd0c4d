"""`mhui fit`, `evaluate` and `calibrate`, and `mhui detect` with a stored resizing."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torchvision import transforms

import mhui_core as mh
from mhui_study.cli.main import main

MODEL = """
import torch
from torch import nn


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))
"""
FIT = "fit photos --model small_model:build --method softmax --image-size 8 --resize 10"
SAVED = "--detector saved --model small_model:build"


def run_command(line):
    return main(line.split())


def read_files(directory="."):
    paths = Path(directory).rglob("*.*")
    return {path: path.read_bytes() for path in paths if path.suffix != ".pyc"}


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    (directory / "small_model.py").write_text(MODEL)
    (directory / "photos").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(80, 9, 9, 3))):
        image = Image.fromarray(pixels.astype(np.uint8)).resize((9 + index % 7, 9 + index % 5))
        image.save(directory / f"photos/{index:02}.png")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        monkeypatch.syspath_prepend(directory)
        assert run_command(f"{FIT} --output saved --min-auroc 0 --false-alarm-rate 0.2") == 0
    return directory


@pytest.fixture(autouse=True)
def detector(template_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template_directory, tmp_path / "work"))
    monkeypatch.syspath_prepend(".")
    return mh.Detector.load("saved", runpy.run_path("small_model.py")["build"]())


def detect_files(paths):
    assert run_command(f"detect {paths} {SAVED} --csv out.csv") == 0
    return pd.read_csv("out.csv", keep_default_na=False)


def test_uploads_of_any_size_get_the_verdict_of_the_classifiers_pixels(detector):
    resize = transforms.Resize(10, transforms.InterpolationMode.BICUBIC)
    transform = transforms.Compose([resize, transforms.CenterCrop(8), transforms.ToTensor()])
    table = detect_files("photos")
    expected = detector.examine(torch.stack([transform(Image.open(p)) for p in table["path"]]))
    assert table["score"].tolist() == pytest.approx(expected.score.tolist(), abs=1e-5)
    assert table["flagged"].tolist() == expected.flagged.tolist()
    assert detector.evaluation.attacks


@pytest.mark.parametrize(("mode", "note"), [("RGB", "not resized"), ("RGBA", "alpha dropped")])
def test_an_ambiguous_file_gets_the_score_of_its_worst_view(detector, mode, note):
    Path("uploads").mkdir()
    size = 8 if mode == "RGB" else 10
    pixels = np.random.default_rng(0).integers(256, size=(30, size, size, 3), dtype=np.uint8)
    for index, image in enumerate(pixels):
        channels = np.dstack([image, np.zeros_like(image)])[..., : len(mode)]
        Image.fromarray(channels).save(f"uploads/{index:02}.png")
    views = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255, detector.read_images("uploads")
    scores, usual_scores = map(detector.score, views)
    table = detect_files("uploads")
    assert table["score"].tolist() == pytest.approx(scores.maximum(usual_scores).tolist(), abs=1e-5)
    assert (table["note"] == note).tolist() == (scores > usual_scores).tolist()
    assert table["flagged"].tolist() == (table["p_value"] <= 0.2).tolist()


def test_a_weak_fit_fails_and_saves_nothing(capsys):
    assert run_command(f"{FIT} --output weak") == 1
    assert "--min-auroc" in capsys.readouterr().err
    assert not Path("weak").exists()


@pytest.mark.parametrize(
    "line",
    [
        f"{FIT} --min-auroc 0 --output saved",
        f"{FIT} --min-auroc 0 --output photos --overwrite",
        f"{FIT} --min-auroc 0 --output small_model.py --overwrite",
        f"{FIT} --min-auroc 0 --output small_model.py/detector",
        f"{FIT} --output new --eps 4/255",
        f"{FIT} --output new --resize 7",
        f"{FIT} --output new --interpolation cubic",
        "fit photos --model small_model:build --output new --resize 10",
        f"{FIT} --output new --model resnet18",
        "fit photos --model small_model:build --output new",
        "fit absent --model small_model:build --output new",
        f"calibrate photos {SAVED}",
        f"calibrate photos {SAVED} --overwrite --false-alarm-rate 0.001",
        f"evaluate photos {SAVED} --output saved --overwrite",
        "evaluate photos --detector saved",
    ],
)
def test_an_invalid_command_changes_no_file(line, capsys):
    before = read_files()
    assert run_command(line) == 2
    assert capsys.readouterr().err.count("\n") == 1
    assert read_files() == before


def test_calibrate_writes_a_copy_or_replaces_on_request(detector):
    before = read_files("saved")
    assert run_command(f"calibrate photos {SAVED} --output copy --false-alarm-rate 0.5") == 0
    assert read_files("saved") == before
    copy = mh.Detector.load("copy", detector.model)
    assert copy.predict(copy.read_images("photos")).sum() == pytest.approx(40, abs=1)
    assert run_command(f"calibrate photos {SAVED} --overwrite") == 0
    assert mh.Detector.load("saved", detector.model).min_p_value == 1 / 81


def test_evaluate_writes_a_report_beside_an_earlier_one(capsys):
    Path("saved-evaluation").mkdir()
    Path("saved-evaluation/report.html").write_text("earlier")
    assert run_command(f"evaluate photos {SAVED} --max-images 12 --eps 8/255") == 0
    assert "PGD 8/255" in capsys.readouterr().out
    assert "PGD 8/255" in Path("saved-evaluation-2/report.html").read_text(encoding="utf-8")
    assert Path("saved-evaluation/report.html").read_text() == "earlier"
