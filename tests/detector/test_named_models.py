"""Models by name, from a Hugging Face cache that the tests fill with small random networks."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from huggingface_hub import constants
from PIL import Image
from safetensors.torch import save_file

import mhui_core as mh
from mhui_core.models.hub import load_named_model
from mhui_study.cli.main import main

TIMM_NAME, VIT_NAME = "timm/test_resnet.r160_in1k", "example/vit"


@pytest.fixture(autouse=True)
def offline_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)


def create_snapshot(name):
    root, revision = Path("cache", f"models--{name.replace('/', '--')}"), 40 * "a"
    (root / "refs").mkdir(parents=True)
    (root / "refs/main").write_text(revision)
    (directory := root / "snapshots" / revision).mkdir(parents=True)
    return directory


def publish_timm_model():
    """Cache a timm model, and return its library's function from an image to logits."""
    model = timm.create_model(TIMM_NAME.removeprefix("timm/")).eval()
    save_file(model.state_dict(), create_snapshot(TIMM_NAME) / "model.safetensors")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return lambda image: model(transform(image)[None])


def publish_vit(directory=None, processor=None, architecture="ViTForImageClassification"):
    """Cache a transformers model, and return its library's function from an image to logits."""
    directory = directory or create_snapshot(VIT_NAME)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 16, "patch_size": 8}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=3, num_attention_heads=2)
    model = getattr(transformers, architecture)(config).eval()
    processor = processor or transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return lambda image: model(**processor(image, return_tensors="pt")).logits


def save_photographs(count=40):
    Path("photos").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(count, 6, 6, 3))):
        image = Image.fromarray(pixels.astype(np.uint8)).resize((20 + index, 50 - index))
        image.save(f"photos/{index:02}.png")


@pytest.mark.parametrize(
    ("name", "publish"), [("timm/test_resnet", publish_timm_model), (VIT_NAME, publish_vit)]
)
def test_a_saved_detector_loads_its_model_and_gives_the_logits_of_its_library(name, publish):
    classify = publish()
    save_photographs()
    detector = mh.Detector(name, method="softmax").fit("photos", evaluate=False)
    detector.save("saved")
    loaded = mh.Detector.load("saved")
    assert loaded.model_name in (TIMM_NAME, VIT_NAME)
    assert loaded.threshold == detector.threshold
    result = loaded.examine(loaded.read_images("photos/07.png"))
    expected = classify(Image.open("photos/07.png"))
    torch.testing.assert_close(result.logits, expected, atol=1e-3, rtol=0)


def test_resize_option_keeps_the_rest_of_the_models_resizing():
    publish_vit()
    save_photographs()
    line = f"fit photos --model {VIT_NAME} --method softmax --min-auroc 0 --resize 20 --output out"
    assert main(line.split()) == 0
    expected = load_named_model(VIT_NAME).resizing.model_copy(update={"size": 20})
    assert expected.interpolation == "bilinear"
    assert mh.Detector.load("out").resizing == expected


def test_a_transformer_is_tapped_and_exported():
    publish_vit()
    save_photographs()
    detector = mh.Detector(VIT_NAME, method="mhui").fit("photos", evaluate=False)
    images = detector.read_images("photos")
    assert len(detector.taps) >= 3
    torch.testing.assert_close(detector.to_module()(images)[1], detector.score(images))


@pytest.mark.parametrize(
    ("processor", "size"),
    [
        (transformers.ConvNextImageProcessor(size={"shortest_edge": 16}, crop_pct=0.8), 20),
        (transformers.BitImageProcessor(size={"shortest_edge": 18}, crop_size=16), 18),
        (transformers.DeiTImageProcessor(size=18, crop_size=16), (18, 18)),
    ],
)
def test_resizing_follows_the_processor(processor, size):
    publish_vit(processor=processor)
    resizing = load_named_model(VIT_NAME).resizing
    assert (resizing.size, resizing.crop_size) == (size, (16, 16))
    save_photographs(8)
    for image in map(Image.open, Path("photos").iterdir()):
        expected = processor(image, do_rescale=False, do_normalize=False).pixel_values[0]
        actual = torch.from_numpy(resizing.resize_pixels(np.asarray(image))).permute(2, 0, 1)
        torch.testing.assert_close(actual.float(), expected.float(), atol=2, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "ViTModel"}, "classifier.bias"),
        ({"processor": transformers.MobileViTImageProcessor(size=18, crop_size=16)}, "preprocess"),
    ],
)
def test_a_model_that_would_give_other_logits_is_rejected(options, message):
    publish_vit(**options)
    with pytest.raises(ValueError, match=message):
        load_named_model(VIT_NAME)


@pytest.mark.parametrize(
    "name",
    ["payload:build", "./example/vit", "example/vit", "timm/local-dir:example/vit", "timm/../x"],
)
def test_a_recorded_name_selects_no_local_code_or_files(name, build_network, create_batch):
    publish_vit(Path(VIT_NAME))
    Path("payload.py").write_text("open('executed', 'w')")
    detector = mh.Detector(build_network(), method="softmax")
    detector.fit(create_batch(40)[0], evaluate=False).save("saved")
    path = Path("saved/detector.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_name": name}))
    with pytest.raises((ValueError, OSError), match=r"model name|download"):
        mh.Detector.load("saved")
    assert not Path("executed").exists()


def test_code_in_a_repository_is_ignored_and_pickles_are_not_loaded():
    publish_vit(directory := create_snapshot(VIT_NAME))
    (directory / "payload.py").write_text("open('executed', 'w')")
    classes = ("AutoConfig", "AutoModelForImageClassification", "AutoImageProcessor")
    extra = {"auto_map": dict.fromkeys(classes, "payload.Model"), "attn_implementation": "a/b"}
    for path in directory.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | extra))
    assert type(load_named_model(VIT_NAME).classifier) is transformers.ViTForImageClassification
    assert not Path("executed").exists()
    shutil.move(directory / "model.safetensors", directory / "pytorch_model.bin")
    with pytest.raises(ValueError, match="safetensors"):
        load_named_model(VIT_NAME)
