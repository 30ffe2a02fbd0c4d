from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from torch import nn

from mhui_core.data.images import Images
from mhui_detector.evaluation import EvaluationProtocol
from scripts import measure_photographs as script


@pytest.fixture
def data_directory(tmp_path):
    for subdirectory in ("imagenette/train", "imagenette/val", "nips2017"):
        for index in range(110):
            path = tmp_path / subdirectory / str(index % 3) / f"{index:03}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    return tmp_path


def test_selection_is_nested_and_skips_the_tuning_files(data_directory):
    fit_paths, test_paths = script.select_files(data_directory, 40, 10)
    assert script.select_files(data_directory, 20, 10)[0] == fit_paths[:20]
    assert len({path.parent for path in fit_paths[:20]}) == 3
    assert [int(path.stem) for path in test_paths["NIPS 2017"]] == list(range(100, 110))
    assert not set(fit_paths) & set(test_paths["Imagenette"])
    with pytest.raises(ValueError, match="111"):
        script.select_files(data_directory, 40, 11)


def test_tables_keep_each_fit_and_test_set_apart(tmp_path):
    classifier = nn.Sequential(nn.Flatten(), nn.Linear(192, 3)).eval()
    detectors = {
        name: SimpleNamespace(score=lambda images: images.mean((1, 2, 3)), threshold=threshold)
        for name, threshold in {"low": 0.1, "high": 0.5}.items()
    }
    protocol, evaluations = EvaluationProtocol(script.CONDITIONS, corruptions=[]), {}
    for name, level in {"dark": 64, "bright": 192}.items():
        images = Images(torch.full((4, 8, 8, 3), level).byte(), torch.zeros(4).long())
        evaluations[name] = script.InMemoryEvaluation(classifier, detectors, images, protocol)
    fits = pd.DataFrame({"method": "gram", "fit_images": [10, 20]}, index=list(detectors))
    script.write_tables(tmp_path, evaluations, fits)
    rates = pd.read_csv(tmp_path / "false_alarms.csv").set_index(["fit_images", "dataset"])
    assert rates["false_alarms"].to_dict() == {
        (10, "dark"): 100,
        (10, "bright"): 100,
        (20, "dark"): 0,
        (20, "bright"): 100,
    }
    assert (tmp_path / "tables.md").read_text(encoding="utf-8").count("| Gram, 20 images |") == 2
