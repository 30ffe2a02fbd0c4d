import subprocess
import sys

import pydantic
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mhui_core as mh
from mhui_core.models.builders import attach_heads, validate_backbone
from mhui_core.registry import ATTACKS, BACKBONES, METHODS, SCORES

pytestmark = pytest.mark.usefixtures("restore_registries")


def build_linear_model():
    return nn.Sequential(nn.Flatten(), nn.Linear(12, 3))


def create_batch():
    return torch.rand(6, 3, 2, 2), torch.arange(6) % 3


def test_registering_does_not_import_torch():
    code = "import sys, mhui_core as mh; mh.register_score('s')(max); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_a_registered_score_joins_the_sweep():
    @mh.register_score("margin")
    def compute_margin(probabilities):
        return probabilities.mean(1).topk(2).values.diff()[:, 0]

    table = mh.fgsm_sweep(build_linear_model(), *create_batch(), epsilons=[0.1])
    assert table["score"].tolist() == ["max_probability", "entropy", "margin"]
    assert SCORES["margin"].load() is compute_margin


def test_a_score_of_the_wrong_shape_is_named():
    mh.register_score("per_head")(lambda probabilities: probabilities.amax(-1))
    with pytest.raises(ValueError, match="'per_head'"):
        mh.fgsm_sweep(build_linear_model(), *create_batch(), epsilons=[0.1])


def test_a_registered_backbone_gets_its_declared_options_and_automatic_taps():
    @mh.register_backbone("plain", display_name="PlainNet")
    class PlainNet(nn.Sequential):
        def __init__(self, num_classes, *, stem_stride):
            blocks = [nn.Conv2d(3, 8, 3, stem_stride), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU()]
            super().__init__(
                *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, num_classes)
            )

    backbone = mh.build_backbone("plain", 3, width=0.5, stem_stride=2)
    spec = validate_backbone(
        "plain", 3, methods=METHODS, method_options={"dsui": {"neck_units": 8}}
    )
    assert backbone[0].stride == (2, 2)
    assert attach_heads("plain", backbone, 3).taps == spec.taps == {"1": 2, "5": 2}
    assert (spec.display_name, spec.combinations[-1]) == ("PlainNet", "1-3")


def test_the_default_combinations_are_the_rows_of_table_1():
    assert BACKBONES["googlenet"].combinations == ("1-3,10", "7-10", "4-10", "1-6,10", "1-10")
    assert BACKBONES["resnet18"].combinations == ("1-2,8", "6-8", "3-8", "1-5,8", "1-8")


def test_a_registered_method_derives_its_options_from_its_signature():
    @mh.register_method("smoothing")
    class LabelSmoothing(mh.Method):
        def __init__(self, backbone, *, amount: float = 0.1):
            super().__init__(backbone)
            self.amount = amount

        def loss(self, batch):
            return F.cross_entropy(self(batch.images), batch.labels, label_smoothing=self.amount)

    spec = METHODS["smoothing"]
    assert (
        spec.load()(build_linear_model(), **spec.options(amount="0.2").model_dump()).amount == 0.2
    )
    assert not spec.uses_cross_entropy_only
    with pytest.raises(pydantic.ValidationError, match="amout"):
        spec.options(amout=0.2)


def test_a_registered_attack_gets_an_adapter_and_one_epsilon_per_call():
    @mh.register_attack("brighten")
    def brighten(model, images, labels, *, eps):
        assert isinstance(model, mh.ClassifierAdapter)
        return images.add_(eps).clamp(0, 1)

    images, labels = create_batch()
    attack = ATTACKS["brighten"].load()
    actual = list(mh.attacks.run_attack(attack, build_linear_model(), images, labels, [0.1, 0.2]))
    torch.testing.assert_close(actual, [(images + eps).clamp(0, 1) for eps in (0.1, 0.2)])


@pytest.mark.parametrize(
    ("transform", "message"), [(lambda x: x + 1, r"\[0, 1\]"), (lambda x: x[0], "shape")]
)
def test_an_invalid_attack_result_is_an_error(transform, message):
    def attack(model, images, labels, *, eps):
        return transform(images)

    with pytest.raises(ValueError, match=message):
        next(mh.attacks.run_attack(attack, build_linear_model(), *create_batch(), [0.1]))


@pytest.mark.parametrize("name", ["entropy", "a/b", "", max])
def test_reserved_and_malformed_names_are_rejected(name):
    with pytest.raises(ValueError, match="score name"):
        mh.register_score(name)


def test_a_name_can_be_registered_again_only_by_the_same_definition():
    mh.register_score("custom")(max)
    mh.register_score("custom", display_name="Custom")(max)
    assert SCORES["custom"].display_name == "Custom"
    with pytest.raises(ValueError, match="already registered"):
        mh.register_score("custom")(min)


def test_an_unknown_name_lists_the_registered_ones():
    with pytest.raises(KeyError, match="fgsm"):
        ATTACKS["fgms"]
    assert "timm/resnet18" in BACKBONES
    assert "keras/resnet18" not in BACKBONES


def test_an_attack_without_eps_is_rejected_at_registration():
    with pytest.raises(TypeError, match="eps"):
        mh.register_attack("custom")(lambda model, images, labels: images)
