import csv
import os
import runpy
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import mhui_core as mh
from mhui_study.cli.detect import scoring
from mhui_study.cli.detect.command import CIFAR10_CLASSES
from mhui_study.cli.main import main

MODEL = """
import torch
from torch import nn


def build_classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))


def build():
    # An image that is entirely black gives NaN.
    return build_classifier(), lambda x: x / x.amax((1, 2, 3), keepdim=True)
"""


CustomDetector = namedtuple("CustomDetector", "detector images options")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    sys.modules.pop("my_model", None)


@pytest.fixture
def custom(colours, tmp_path):
    """A saved detector for gray 8×8 images, and the options that name it."""
    Path("my_model.py").write_text(MODEL)
    gray = mh.load_dataset(tmp_path / "colours.npz", channels=1)
    detector = mh.Detector(*runpy.run_path("my_model.py")["build"](), method="mhui", taps=["1"])
    detector.fit(gray.train).save("saved")
    save_images(gray.test.pixels[..., 0], "gray")
    return CustomDetector(detector, gray.test, ["--detector", "saved", "--model", "my_model:build"])


def save_images(pixels, directory):
    Path(directory).mkdir()
    for index, image in enumerate(np.asarray(pixels)):
        Image.fromarray(image).save(f"{directory}/{index:02}.png")


def run_detect(*arguments, status=0):
    assert main(["detect", *arguments, "--csv", "out.csv"]) == status
    with Path("out.csv").open(encoding="utf-8", newline="") as file:
        return {Path(row["path"]).name: row for row in csv.DictReader(file)}


@pytest.mark.parametrize(
    ("name", "options"), [("resnet18", []), ("googlenet", ["--detector", "GoogLeNet"])]
)
def test_bundled_detectors_flag_saved_attacks_and_state_their_domain(sample, name, options, capsys):
    detector, clean = mh.Detector.pretrained(name), sample.test[:10]
    adversarial = mh.attacks.pgd(detector.model, clean.floats(), clean.labels, eps=8 / 255, steps=4)
    pixels = torch.cat([clean.pixels, (255 * adversarial).round().byte().permute(0, 2, 3, 1)])
    save_images(pixels, "images")
    run_detect("images", *options)
    table = pd.read_csv("out.csv")
    assert list(table) == ["path", "score", "p_value", "flagged", "prediction", "note"]
    expected = detector.examine(pixels.permute(0, 3, 1, 2) / 255)
    assert table["score"].tolist() == pytest.approx(expected.score.tolist(), abs=1e-3)
    assert table["flagged"].tolist() == expected.flagged.tolist()
    assert table["flagged"][:10].sum() < table["flagged"][10:].sum()
    assert table["prediction"].tolist() == [sample.classes[n] for n in expected.logits.argmax(1)]
    assert "CIFAR-10" in capsys.readouterr().out
    assert sample.classes == CIFAR10_CLASSES


@pytest.mark.parametrize("model", ["my_model:build", "./my_model.py:build"])
def test_a_custom_detector_scores_each_file_once_a_batch_at_a_time(
    custom, model, monkeypatch, capsys
):
    detector, images, options = custom
    expected, examine, sizes = detector.score(images.floats()).tolist(), mh.Detector.examine, []
    monkeypatch.setattr(scoring, "BATCH_PIXELS", 7 * 8 * 8)
    monkeypatch.setattr(mh.Detector, "examine", lambda d, x: sizes.append(len(x)) or examine(d, x))
    rows = run_detect("gray", "gray/03.png", *options[:-1], model)
    assert [float(row["score"]) for row in rows.values()] == pytest.approx(expected, abs=1e-5)
    assert sizes == [7, 7, 7, 7, 2]
    assert "CIFAR" not in capsys.readouterr().out


def test_what_cannot_be_scored_is_named_and_the_rest_is_scored(custom, capsys):
    os.truncate("gray/01.png", 60)
    Image.new("L", (8, 8)).save("gray/02.png")
    Path("gray/Thumbs.db").touch()
    Path("empty").mkdir()
    rows, errors = (
        run_detect("gray", "gone.png", "empty", *custom.options, status=1),
        capsys.readouterr().err,
    )
    for name in ("01.png", "02.png", "gone.png", "empty"):
        row = rows.pop(name)
        assert (row["score"], row["flagged"]) == ("", "")
        assert f"{name}: {row['note']}" in errors
    assert len(rows) == 28
    assert all(row["score"] and row["flagged"] for row in rows.values())


@pytest.mark.parametrize(
    ("image", "note"),
    [
        (Image.new("L", (20, 10), 99), "resized from 10×20"),
        (Image.new("RGB", (8, 8), "red"), "converted to grayscale"),
        (Image.new("LA", (8, 8), (99, 99)), "transparency composited on white"),
    ],
)
def test_a_converted_image_gets_a_verdict_only_on_request(custom, image, note, capsys):
    image.save("a.png")
    row, output = run_detect("a.png", *custom.options)["a.png"], capsys.readouterr().out
    assert (row["flagged"], row["note"]) == ("", note)
    assert "0 passed, 1 unsure" in output
    assert "--convert" in output
    converted = run_detect("a.png", "--convert", *custom.options)["a.png"]
    assert converted["flagged"] in ("True", "False")
    assert (converted["score"], converted["note"]) == (row["score"], note)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse some of these names")
def test_names_stay_text_in_the_terminal_and_in_a_spreadsheet(custom, capsys):
    names = ["=1+1.png", "@a.png", "+b.png", " =c.png", 'd;=e,"f".png', "g\n\x1b[2K.png", "é.png"]
    for name in [*names, "\udce9.png"]:
        Path(name).write_bytes(Path("gray/00.png").read_bytes())
    rows = run_detect(*names, "\udce9.png", *custom.options)
    assert all(Path(rows[name]["path"]).samefile(name) for name in names)
    assert not any(row["path"].lstrip().startswith(tuple("=+-@")) for row in rows.values())
    assert "g\\n\\x1b[2K.png" in capsys.readouterr().out


@pytest.mark.parametrize("target", ["gray/00.png", "gray/01.png", "my_model.py", "saved", "in.csv"])
def test_the_csv_file_replaces_no_input_or_other_work(custom, target, capsys):
    Path("in.csv").write_bytes(Path("gray/00.png").read_bytes())
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert main(["detect", "--csv", target, "gray/01.png", "in.csv", *custom.options]) == 2
    assert f"--csv {Path(target)}" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


def test_an_interruption_leaves_the_earlier_csv_file(custom, monkeypatch):
    def read_or_interrupt(path, read=scoring.read_frames):
        if path.name == "20.png":
            raise KeyboardInterrupt
        return read(path)

    before = run_detect("gray/00.png", *custom.options)
    monkeypatch.setattr(scoring, "BATCH_PIXELS", 1)
    monkeypatch.setattr(scoring, "read_frames", read_or_interrupt)
    assert run_detect("gray", *custom.options, status=130) == before
    assert list(Path().glob("*out.csv")) == [Path("out.csv")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--detector resnet81", "did you mean 'resnet18'"),
        ("--detector saved", "needs --model"),
        ("--model my_model:build", "needs --detector DIR"),
        ("--detector saved --model my_model", "MODULE:FACTORY"),
        ("--detector saved --model absent:build", "No module named 'absent'"),
        ("--detector saved --model my_model:biuld", "no attribute 'biuld'"),
        ("--detector saved --model builtins:dict", "must return the classifier"),
        ("--detector saved --model my_model:build_classifier", "preprocess"),
        ("--detector gray --model my_model:build", "detector.json"),
    ],
)
def test_an_invalid_detector_or_model_exits_with_the_cause(custom, options, message, capsys):
    assert main(["detect", "gray", "--csv", "out.csv", *options.split()]) == 2
    assert message in capsys.readouterr().err
    assert not Path("out.csv").exists()


def test_help_and_a_missing_file_do_not_import_torch():
    code = (
        "import sys, contextlib; from mhui_study.cli.main import main\n"
        "with contextlib.suppress(SystemExit): main(['--help'])\n"
        "print(main(['detect', 'gone.png']), 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "detect" in output
    assert output.split()[-2:] == ["2", "False"]


@pytest.mark.parametrize("suffix", ["tif", "png", "gif"])
def test_a_multi_frame_file_gets_the_result_of_its_worst_frame(custom, suffix, monkeypatch):
    monkeypatch.setattr(scoring, "BATCH_PIXELS", 1)  # The frames span two batches.
    scores = custom.detector.score(custom.images.floats())
    indices = [*scores.argsort()[:5].tolist(), int(scores.argmax())]
    monkeypatch.setattr(mh.Detector, "threshold", property(lambda _: float(scores.median())))
    first, *others = (Image.open(f"gray/{index:02}.png") for index in indices)
    first.save(f"a.{suffix}", save_all=True, append_images=others)
    rows = run_detect(f"a.{suffix}", first.filename, others[-1].filename, *custom.options)
    actual, best, worst = rows.values()
    assert (best["flagged"], actual["flagged"]) == ("False", "True")
    assert float(actual["score"]) == pytest.approx(float(worst["score"]), abs=1e-5)
    assert "6 of 6" in actual["note"]


@pytest.mark.parametrize(
    ("frame", "status"), [(Image.new("L", (9, 9), 9), 0), (Image.new("L", (8, 8)), 1)]
)
def test_a_later_frame_without_a_verdict_prevents_a_pass(custom, frame, status):
    index = custom.detector.score(custom.images.floats()).argmin()
    Image.open(f"gray/{index:02}.png").save("a.tif", save_all=True, append_images=[frame])
    row = run_detect("a.tif", *custom.options, status=status)["a.tif"]
    assert row["flagged"] == ""
    assert "frame 2" in row["note"]


def test_exif_rotation_is_noted_and_keeps_its_verdict(custom):
    image = Image.open("gray/00.png").transpose(Image.Transpose.ROTATE_90)
    image.getexif()[0x0112] = 6
    image.save("a.png", exif=image.getexif())
    rotated, upright = run_detect("a.png", "gray/00.png", *custom.options).values()
    assert "EXIF" in rotated["note"]
    assert (rotated["flagged"], upright["note"]) == (upright["flagged"], "")
    assert float(rotated["score"]) == pytest.approx(float(upright["score"]), abs=1e-5)


@pytest.mark.skipif(sys.platform == "win32", reason="symlinks need a privilege")
def test_symlink_loops_and_unlistable_directories_do_not_stop_other_files(custom, monkeypatch):
    def list_or_deny(path, iterdir=Path.iterdir):
        if path.name == "private":
            raise PermissionError(13, "Permission denied")
        return iterdir(path)

    for name in ("gray/loop", "gray/loop.png", "cycle"):
        Path(name).symlink_to(Path(name).name)
    Path("gray/private").mkdir()
    monkeypatch.setattr(Path, "iterdir", list_or_deny)
    rows = run_detect("gray", "cycle", *custom.options, status=1)
    unscored = {name for name, row in rows.items() if not row["score"]}
    assert (unscored, len(rows)) == ({"loop.png", "cycle", "private"}, 33)


@pytest.mark.parametrize(
    "arguments",
    ["{}", "gray {}", "gray --csv {}.png", "gray --model {}.py:build", "gray --detector {}"],
)
def test_control_characters_never_reach_the_terminal(custom, arguments, capsys):
    assert main(["detect", *custom.options, *arguments.format("a\x1b[2K").split()]) != 0
    assert "\x1b" not in "".join(capsys.readouterr())
