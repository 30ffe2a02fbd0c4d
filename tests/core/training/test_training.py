import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import mhui_core as mh
from mhui_core.data.images import split_holdout
from mhui_core.methods.base import Method
from mhui_core.training.augmentation import augment_images


def test_the_default_schedule_is_the_papers():
    rates = [mh.Recipe().compute_learning_rate(epoch + 0.5) for epoch in (0, 35, 69, 70, 99)]
    assert rates == pytest.approx([7.5e-5, 7.5e-4, 9.428571e-5, 7.5e-5, 3.466667e-6])


def test_interrupted_training_ends_where_uninterrupted_training_does(colours, tmp_path):
    class RecordingMethod(Method):
        def loss(self, batch):
            epochs.append(batch.epoch)
            if batch.epoch == stop:
                raise KeyboardInterrupt
            return super().loss(batch)

    def train_model(checkpoint):
        model = RecordingMethod(mh.build_backbone("resnet18", 3, width=0.125))
        mh.train_classifier(
            model, colours.train, mh.Recipe(epochs=3, batch_size=60), checkpoint=checkpoint
        )
        return model.state_dict()

    epochs, stop = [], 2
    with pytest.raises(KeyboardInterrupt):
        train_model(tmp_path / "checkpoint")
    epochs, stop = [], None
    resumed = train_model(tmp_path / "checkpoint")
    assert epochs == [2, 2]
    torch.testing.assert_close(resumed, train_model(None), rtol=0, atol=0)


def test_a_diverging_loss_is_an_error(colours):
    model, recipe = (
        mh.build_backbone("resnet18", 3, width=0.125),
        mh.Recipe(learning_rate=1e30, batch_size=10),
    )
    with pytest.raises(FloatingPointError, match="lower learning_rate"):
        mh.train_classifier(model, colours.train, recipe)


@pytest.mark.parametrize("augmentation", [False, True])
def test_heads_learn_with_and_without_augmentation(augmentation, colours):
    backbone, passes = mh.build_backbone("resnet18", 3, width=0.125).eval(), []
    model = mh.MultiHead(backbone, 3, taps=["stem", "layer1.0"])
    backbone.fc.register_forward_hook(lambda *_: passes.append(1))
    recipe = mh.HeadRecipe(epochs=10, batch_size=30, learning_rate=0.01, augmentation=augmentation)
    history = mh.train_heads(model, colours.train, recipe, calibration=colours.test)
    assert (history.filter(like="head_").iloc[-1] > 90).all()
    assert (len(passes) >= 40) == augmentation


@pytest.mark.parametrize("flip", [False, True])
def test_augmented_images_are_shifted_crops_mirrored_only_if_allowed(flip):
    image = torch.randint(1, 256, (10, 12, 3), dtype=torch.uint8)
    padded = F.pad(image, (0, 0, 4, 4, 4, 4))
    crops = [padded[top : top + 10, left : left + 12] for top in range(9) for left in range(9)]
    results = augment_images(
        mh.Images(image.expand(40, -1, -1, -1), torch.zeros(40)), flip=flip
    ).pixels
    unflipped = [any(result.equal(crop) for crop in crops) for result in results]
    mirrored = [any(result.flip(1).equal(crop) for crop in crops) for result in results]
    assert all(a != b for a, b in zip(unflipped, mirrored, strict=True))
    assert any(mirrored) == flip
    assert len(results.unique(dim=0)) > 20


@given(st.lists(st.integers(5, 40), min_size=2, max_size=6), st.integers(1, 9))
def test_data_sorted_by_class_is_split_proportionally_and_completely(sizes, count):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    train, calibration = split_holdout(mh.Images(torch.arange(len(labels)), labels), count)
    assert (
        torch.cat([train.pixels, calibration.pixels]).sort().values.equal(torch.arange(len(labels)))
    )
    expected = count * torch.tensor(sizes) / sum(sizes)
    assert (calibration.labels.bincount(minlength=len(sizes)) - expected).abs().max() <= 2


@pytest.mark.parametrize("name", ["googlenet", "resnet18"])
def test_activation_checkpointing_gives_the_same_weights(name, colours, monkeypatch):
    def train_model():
        model, passes = mh.build_backbone(name, 3, width=0.125), []
        next(model.stem.children()).register_forward_hook(lambda *_: passes.append(1))
        mh.train_classifier(model, colours.train[:32], mh.Recipe(epochs=1, batch_size=16))
        return model.state_dict(), len(passes)

    expected, passes = train_model()
    monkeypatch.setattr("mhui_core.training.activation_checkpointing.MAX_ACTIVATION_BYTES", 0)
    weights, more_passes = train_model()
    assert more_passes == passes + 2
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("limit", "sizes"), [(45, [20, 20]), (10, [10]), (10**6, [20] * 6), (None, [20] * 6)]
)
def test_an_epoch_can_be_shortened_to_images_sampled_per_epoch(limit, sizes, colours):
    class RecordingMethod(Method):
        def loss(self, batch):
            epoch_labels[batch.epoch].append(batch.labels.tolist())
            return super().loss(batch)

    epoch_labels = [[], []]
    model = RecordingMethod(mh.build_backbone("resnet18", 3, width=0.125))
    recipe = mh.Recipe(epochs=2, batch_size=20, images_per_epoch=limit)
    mh.train_classifier(model, colours.train[:120], recipe)
    assert [[len(labels) for labels in epoch] for epoch in epoch_labels] == [sizes, sizes]
    assert epoch_labels[0] != epoch_labels[1]
