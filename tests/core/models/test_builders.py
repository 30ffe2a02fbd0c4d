import pytest
import torch
from torch import nn

import mhui_core as mh
from mhui_core.models.builders import attach_heads, validate_backbone
from mhui_core.models.layers import MIN_CHANNELS
from mhui_core.registry import METHODS


@pytest.mark.parametrize("name", ["googlenet", "resnet18"])
@pytest.mark.parametrize("width", [0.01, 0.1])
def test_a_narrow_backbone_trains(name, width, sample):
    backbone = mh.build_backbone(name, 10, width=width)
    convolutions = [layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d)]
    assert min(layer.out_channels for layer in convolutions) == MIN_CHANNELS
    recipe = mh.Recipe(epochs=1, batch_size=8, reduced_precision=False)
    assert mh.train_classifier(backbone, sample.train[:16], recipe)["loss"].notna().all()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet18", {"width": 1000}, "width"),
        ("resnet18", {"width": 0}, "width"),
        ("resnet18", {"stem_stride": 0}, "stem_stride"),
        ("vgg", {}, "googlenet"),
        ("timm/resnet_18", {}, "resnet18"),
        ("torchvision/fcn_resnet50", {}, "no classifier"),
        ("torchvision/squeezenet1_0", {"image_size": (8, 8)}, "image_size"),
    ],
)
def test_an_impossible_backbone_is_an_error(name, options, message):
    with pytest.raises(ValueError, match=message):
        mh.build_backbone(name, 10, **options)


@pytest.mark.parametrize(
    "name", ["timm/test_vit", "torchvision/mobilenet_v3_small", "torchvision/squeezenet1_1"]
)
def test_a_library_architecture_trains_with_every_method(name, sample):
    data, recipe = sample.train[:4], mh.Recipe(epochs=1, reduced_precision=False)
    options = {"dsui": {"neck_units": 8}}
    spec = validate_backbone(name, 10, methods=METHODS, method_options=options)
    assert spec.combinations[-1] == f"1-{spec.num_heads}"
    for method_name, method in METHODS.items():
        keywords = method.options(**options.get(method_name, {})).model_dump()
        model = method.load()(mh.build_backbone(name, 10), **keywords)
        mh.train_classifier(model, data, recipe, out_of_domain=data if method.uses_ood else None)
        if method.has_heads:
            model = attach_heads(name, model.backbone, 10, hidden_units=8)
            mh.train_heads(model, data, mh.HeadRecipe(epochs=1))
            assert model.taps == spec.taps
        assert model.head_logits(data.floats()).isfinite().all()


def build_convolutions(num_classes):
    layers = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, num_classes, 3)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.mark.parametrize(
    ("build", "fields", "method", "message"),
    [
        (build_convolutions, {}, "mc_dropout", r"'mc_dropout'.*nn\.Linear"),
        (build_convolutions, {"taps": ["block"]}, "mhui", "no layer 'block'"),
        (lambda _: build_convolutions(4), {}, "mhui", "4 logits for 3 classes"),
        (lambda n: build_convolutions(n).append(nn.Softmax(1)), {}, "dpn", "probabilities"),
        (lambda n: build_convolutions(n).append(nn.Linear(9, n)), {}, "mhui", "image_size"),
        (
            lambda n: build_convolutions(n).extend([nn.Linear(n, n), nn.LogSoftmax(1)]),
            {},
            "dsui",
            "logits must come from",
        ),
    ],
)
@pytest.mark.usefixtures("restore_registries")
def test_an_unusable_backbone_fails_validation(build, fields, method, message):
    mh.register_backbone("custom", **fields)(build)
    with pytest.raises(ValueError, match=message):
        validate_backbone("custom", 3, methods=[method])


@pytest.mark.parametrize("name", ["googlenet", "resnet18"])
def test_input_gradients_are_contiguous(name):
    images = torch.rand(2, 3, 32, 32, requires_grad=True)
    (gradient,) = torch.autograd.grad(mh.load_pretrained(name)(images).sum(), images)
    assert gradient.is_contiguous()
