"""Every kind of source gives the same bounded sample, with labels that match the classifier."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import mhui_core as mh
from mhui_detector import Resizing, sampling, sources
from mhui_detector.labels import check_label_agreement, complete_labels
from mhui_detector.sampling import sample_images
from mhui_detector.sources import UNLABELLED, ImageReader

READER = ImageReader(3, Resizing(size=9, crop_size=(8, 8)))


@pytest.fixture
def images(tmp_path):
    """Forty images whose first pixel is their index, also saved in `tmp_path`."""
    pixels = torch.randint(256, (40, 8, 8, 3), dtype=torch.uint8)
    pixels[:, 0, 0, 0] = torch.arange(40)
    for index, image in enumerate(pixels):
        Image.fromarray(image.numpy()).save(tmp_path / f"{index:02}.png")
    return mh.Images(pixels, torch.arange(40))


@pytest.mark.parametrize(
    ("create_source", "has_labels"),
    [
        (lambda x, y, directory: directory, False),
        (lambda x, y, directory: str(directory), False),
        (lambda x, y, directory: [*directory.iterdir(), directory], False),
        (lambda x, y, directory: x, False),
        (lambda x, y, directory: iter(x.split(7)), False),
        (lambda x, y, directory: DataLoader(TensorDataset(x), 7), False),
        (lambda x, y, directory: TensorDataset(x), False),
        (lambda x, y, directory: (x, y), True),
        (lambda x, y, directory: DataLoader(TensorDataset(x, y, y), 7), True),
    ],
)
def test_every_source_gives_the_same_8_bit_images(create_source, has_labels, images, tmp_path):
    sample = sample_images(create_source(images.floats(), images.labels, tmp_path))
    sample = sample[sample.pixels[:, 0, 0, 0].argsort()]
    torch.testing.assert_close(sample.pixels, images.pixels)
    assert (sample.labels == (images.labels if has_labels else UNLABELLED)).all()


@given(st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1), st.integers(1, 30))
def test_a_sample_holds_distinct_unchanged_images_with_their_labels(batch_specs, count):
    labels = torch.arange(sum(size for size, _ in batch_specs)) % 255
    offsets = torch.cat([torch.full((size,), 0.5 * is_float) for size, is_float in batch_specs])
    sizes, values = [size for size, _ in batch_specs], labels + offsets
    batches = (values / 255).view(-1, 1, 1, 1).split(sizes), torch.arange(len(labels)).split(sizes)
    sample = sample_images(zip(*batches, strict=True), count)
    assert len(sample.labels.unique()) == len(sample) == min(count, len(labels))
    torch.testing.assert_close(sample.pixels.flatten().float(), values[sample.labels])


def test_the_default_sample_is_bounded_in_bytes_and_decodes_only_its_files(
    images, tmp_path, monkeypatch
):
    paths, read_frames = [], sources.read_frames
    monkeypatch.setitem(sampling.DEFAULT_MAX_BYTES, torch.uint8, 8 * images.pixels[0].nbytes)
    monkeypatch.setattr(sources, "read_frames", lambda p: paths.append(p) or read_frames(p))
    sample = sample_images(tmp_path)
    assert len(sample) == len(paths) == 8
    assert sample.pixels[:, 0, 0, 0].max() >= 8


def test_files_of_any_mode_and_size_are_read_and_unreadable_ones_skipped(tmp_path):
    for name, mode in {"a.jpg": "CMYK", "b.png": "LA", "c.gif": "P", "d.webp": "RGB"}.items():
        Image.new("RGB", (30, 5), "gray").convert(mode).save(tmp_path / name)
    Image.fromarray(np.full((7, 20), 128 * 257, np.uint16)).save(tmp_path / "e.png")
    (tmp_path / "notes.txt").write_text("text")
    (tmp_path / "broken.jpg").write_text("text")
    with pytest.warns(UserWarning, match="broken.jpg"):
        sample = sample_images(tmp_path, reader=READER)
    assert sample.pixels.shape == (5, 8, 8, 3)
    assert (sample.pixels.float().mean((1, 2, 3)) - 128).abs().max() < 10


@pytest.mark.parametrize("sizes", [[(8, 8), (30, 5)], [(1600, 1200)]])
def test_mixed_or_full_size_photographs_need_a_resizing(sizes, tmp_path):
    for index, size in enumerate(sizes):
        Image.new("RGB", size).save(tmp_path / f"{index}.png")
    with pytest.raises(ValueError, match="image_size"):
        sample_images(tmp_path)


@pytest.mark.parametrize(("name", "error"), [("absent", FileNotFoundError), ("", ValueError)])
def test_a_path_without_images_is_rejected(name, error, tmp_path):
    with pytest.raises(error, match=tmp_path.name):
        sample_images(tmp_path / name)


def test_missing_labels_become_predictions(sample, googlenet):
    images = sample.test[:20]
    labels = images.labels.where(torch.arange(20) < 5, UNLABELLED)
    actual = complete_labels(mh.ClassifierAdapter(googlenet), mh.Images(images.pixels, labels))
    predictions = mh.ClassifierAdapter(googlenet)(images.floats()).argmax(1)
    assert torch.equal(actual.labels, torch.cat([images.labels[:5], predictions[5:]]))


def simulate_classifier(labels, class_count, accuracy, confidence):
    guesses = torch.randint(class_count, labels.shape)
    predictions = labels.where(torch.rand(len(labels)) < accuracy, guesses)
    return confidence * torch.eye(class_count)[predictions] + (1 - confidence) / class_count


@given(
    st.sampled_from([2, 10, 1000]), st.integers(20, 256), st.floats(0.3, 1), st.integers(0, 2**16)
)
def test_right_labels_are_accepted_for_a_weak_overconfident_classifier(
    class_count, image_count, accuracy, seed
):
    labels = torch.randint(min(class_count, 10), (image_count,), generator=torch.manual_seed(seed))
    probabilities = simulate_classifier(labels, class_count, accuracy, min(1, accuracy + 0.4))
    assert check_label_agreement(labels, probabilities) is None


@pytest.mark.parametrize(
    ("classes", "class_count", "corrupt", "confidence"),
    [
        ([0, 217, 482], 1000, lambda labels: labels.unique(return_inverse=True)[1], 0.7),
        (range(1000), 1000, lambda labels: labels % 3, 0.001),
        (range(1000), 1000, lambda labels: labels.roll(1), 0.7),
        (range(10), 10, lambda labels: (labels + 1) % 10, 0.9),
        (range(10), 10, lambda labels: labels.roll(1), 0.9),
        (range(10), 10, torch.zeros_like, 0.9),
        (range(2), 2, lambda labels: 1 - labels, 0.9),
    ],
)
def test_labels_of_another_numbering_or_order_are_rejected(
    classes, class_count, corrupt, confidence
):
    labels = torch.tensor(classes)[torch.randint(len(classes), (120,))]
    probabilities = simulate_classifier(labels, class_count, 0.85, confidence)
    with pytest.raises(ValueError, match="labels"):
        check_label_agreement(corrupt(labels), probabilities)
