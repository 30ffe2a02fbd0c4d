from pathlib import Path

import pytest

from mhui_study.config.attack_parameters import AttackParameters
from mhui_study.config.loading import parse_stored_parameters, read_parameters
from mhui_study.config.parameters import Parameters
from mhui_study.storage.runs import read_manifest

ROOT = Path(__file__).parents[3]


def read_benchmark(name="attacks", **overrides):
    return read_parameters(ROOT / "params" / f"{name}.yaml", overrides)


def test_full_benchmark_has_three_jobs_of_13_conditions():
    parameters = read_benchmark()
    assert [len(parameters.list_attack_conditions(job)) for job in parameters.jobs] == [13, 13, 13]


def test_overrides_are_normalized():
    parameters = read_benchmark(
        "attacks-quick", attacks="PGD, DeepFool", pixel_epsilons="8/255, 0.00392"
    )
    expected = [("pgd", 1 / 255), ("pgd", 8 / 255), ("deepfool", None)]
    assert parameters.list_attack_conditions(parameters.jobs[0]) == expected


def test_attack_that_needs_heads_skips_the_prior_network():
    parameters = read_benchmark(attacks="fgsm, fgsm_heads", backbones="resnet18")
    counts = {job.method: len(parameters.list_attack_conditions(job)) for job in parameters.jobs}
    assert counts == {"mhui": 6, "rkl_adversarial": 3}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("atacks", "pgd", "'attacks'"),
        ("harmless", "jpeg_75", "unknown key"),
        ("detectors", "grahm", "'gram'"),
        ("detectors", "[]", "one"),
        ("attacks", "[]", "one"),
        ("postprocessing", "[]", "one"),
        ("postprocessing", "jpeg_91", "jpeg_9"),
        ("adaptive_attacks.mhui", "joint_apdg", "joint_apgd"),
        ("adaptive_attacks.mhui", "multi_target_pgd", "one"),
        ("methods", "dsui", "dsui"),
        ("controls", "noise", "sweep"),
        ("pixel_epsilons", "8", "levels"),
        ("pixel_epsilons", "0.001", "levels"),
        ("attack_epsilons.square", "[]", "ε"),
        ("attack_options.pgd.stepz", "3", "'steps'"),
        ("attack_options.pgd.steps", "many", "int"),
        ("calibration_images", "2000", "1000"),
        ("calibration_images", "5", "19"),
    ],
)
def test_invalid_value_is_reported_under_its_key(key, value, message):
    with pytest.raises(ValueError, match=f"{key}: .*{message}"):
        read_benchmark(**{key: value})


def test_pretrained_detector_requires_the_bundled_networks():
    with pytest.raises(ValueError, match="pretrained_detector: "):
        read_benchmark(pretrained=False)


def test_stored_keys_of_format_1_are_upgraded():
    stored = read_manifest(ROOT / "tests" / "stored" / "attacks-format-1")["parameters"]
    actual = parse_stored_parameters(stored)
    assert actual.jobs == read_benchmark().jobs
    protocol = actual.create_protocol(actual.jobs[0])
    assert (len(protocol.conditions), list(protocol.postprocessing)) == (9, ["lossless"])
    assert list(protocol.corruptions) == stored["harmless"]
    assert protocol.attack_options["cw"] == {"steps": 40, "searches": 3, "confidence": 0.5}
    assert list(actual.adaptive_epsilons) == stored["knowing_epsilons"]


def test_every_key_is_documented():
    page = (ROOT / "docs" / "attacks.md").read_text(encoding="utf-8")
    keys = set(AttackParameters.model_fields) - set(Parameters.model_fields)
    assert [key for key in keys if f"`{key}`" not in page] == []
