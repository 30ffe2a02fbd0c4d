from types import SimpleNamespace

import numpy as np
import pytest
import torchvision
from PIL import Image

import mhui_core as mh


def save_arrays(root, arrays):
    for name, array in arrays.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(array).save(root / name)


def write_images(root, *names, size=(8, 8)):
    """Write an image for each of `names`, filled with the name's index."""
    for value, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", size, value).save(root / name)


def get_class_by_pixel_value(dataset, *splits):
    return {
        int(image[0, 0, 0]): dataset.classes[label]
        for split in splits
        for image, label in zip(split.pixels, split.labels, strict=True)
    }


@pytest.mark.parametrize(
    ("train", "test"),
    [("train", "test"), ("Training", "val"), ("zip/seg_train", "zip/seg_test")],
)
def test_ignored_files_and_missing_classes_do_not_shift_labels(tmp_path, train, test):
    names = [f"{train}/ant/1.png", f"{train}/bée/deep/2.BMP", f"{train}/cat/3.png"]
    names += [f"{test}/cat/4.png", f"{test}/be\u0301e/5.png"]
    ignored = [f"{train}/.ipynb_checkpoints/6.png", f"{train}/cat/._3.png", "__MACOSX/a/7.png"]
    write_images(tmp_path, *names, *ignored, "preview.png")
    for name in (".DS_Store", "cat/Thumbs.db", "notes/read me.txt"):
        (tmp_path / train / name).parent.mkdir(exist_ok=True)
        (tmp_path / train / name).touch()
    dataset = mh.load_dataset(tmp_path)
    assert dataset.classes == ("ant", "bée", "cat")
    assert get_class_by_pixel_value(dataset, dataset.train) == {0: "ant", 1: "bée", 2: "cat"}
    assert get_class_by_pixel_value(dataset, dataset.test) == {3: "cat", 4: "bée"}


def test_one_directory_of_classes_is_stratified_and_numbered_like_torchvision(tmp_path):
    counts = {"train": 10, "Test tube": 20, "10": 5, "9": 5}
    write_images(
        tmp_path, *(f"{name}/{n}.png" for name, count in counts.items() for n in range(count))
    )
    dataset = mh.load_dataset(tmp_path)
    assert list(dataset.classes) == torchvision.datasets.ImageFolder(tmp_path).classes
    assert dataset.test.labels.bincount().tolist() == [1, 1, 4, 2]
    actual = get_class_by_pixel_value(dataset, dataset.train, dataset.test)
    assert actual == dict(enumerate(name for name, n in counts.items() for _ in range(n)))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "one subdirectory"),
        (["1.png", "2.png"], "one subdirectory"),
        (["train/1.png", "test/2.png"], "train needs one subdirectory"),
        (["train/a/1.png", "train/b/1.png", "test/2.png"], "test needs one subdirectory"),
        (["train/a/1.png", "other/a/1.png"], "unclear which of other, train"),
        (["val/a/1.png", "val/b/1.png", "test/a/1.png", "test/b/1.png"], "unclear which"),
        (["TrainData/a/1.png", "TestData/b/1.png"], "no class in common"),
        (["train/Cat/1.png", "train/a/1.png", "test/cat/1.png"], "'cat'.*'Cat'"),
        (["train/a/1.png", "train/b/1.png", "test/unknown/1.png"], "no class in common"),
        (["train/cat/1.png", "train/dog/1.png", "test/cat/1.png", "test/dogs/1.png"], "'dogs'"),
        (["train/cat/1.png", "train/dog/1.png", "test/cat/1.png", "test/pup/1.png"], "'pup'"),
        (
            [
                "train/a/1.png",
                "train/dog/1.png",
                "test/a/1.png",
                "test/dog/1.png",
                "test/dogs/1.png",
            ],
            "'dogs'",
        ),
        (["a/train/1.png", "a/test/1.png", "b/1.png"], "b.1.png"),
        (["a/val/1.png", "a/test/1.png", "b/val/1.png", "b/test/1.png"], "unclear which"),
        (["a/1.png", "b/1.png", "test/a/1.png", "test/b/1.png"], "unclear which"),
        (["a_train/1.png", "a_test/1.png", "b_train/1.png"], "which of a_train, a_test"),
        (["a/1.png", "a/test/1.png", "b/1.png", "b/test/1.png"], "outside 'test'"),
        (["a/train/1.png", "a/new/1.png", "b/train/1.png", "b/new/1.png"], "outside 'train'"),
        (["0/1.png", "1/1.png", "-1.0/1.png"], "'-1.0'"),
        (["0/1.png", "1/1.png", "-1/1.png"], "'-1'"),
        (["a/1.png", "a/2.png"], "only one class"),
    ],
)
def test_an_invalid_layout_raises_with_the_cause(tmp_path, names, message):
    write_images(tmp_path, *names)
    with pytest.raises(ValueError, match=message):
        mh.load_dataset(tmp_path)


def test_every_corrupt_image_of_a_data_set_is_named(tmp_path):
    write_images(tmp_path, "a/1.png", "b/2.png")
    for name in ("a/0.jpg", "b/phone.HEIC"):
        (tmp_path / name).write_text("no image")
    with pytest.raises(ValueError, match=r"(?s)2 of its 4 images.*0\.jpg.*phone\.HEIC"):
        mh.load_dataset(tmp_path)


def test_mixed_sizes_need_an_image_size(tmp_path):
    save_arrays(tmp_path, {"a/1.png": np.ones((20, 30), "u1"), "b/2.png": np.zeros((8, 8), "u1")})
    with pytest.raises(ValueError, match=r"1\.png.*20×30.*2\.png.*8×8.*image_size"):
        mh.load_dataset(tmp_path)
    grayscale = mh.load_dataset(tmp_path, image_size=(6, 4), channels=1)
    assert grayscale.train.floats().shape == (1, 1, 6, 4)


def test_files_and_arrays_are_resized_alike(tmp_path):
    random = np.random.default_rng(0)
    save_arrays(
        tmp_path, {f"{c}/1.png": random.integers(256, size=(9, 12, 3), dtype="u1") for c in "ab"}
    )
    mh.load_dataset(tmp_path).save(tmp_path / "copy.npz")
    files, arrays = (mh.load_dataset(tmp_path / name, image_size=5) for name in ("", "copy.npz"))
    assert files.checksum == arrays.checksum


def test_a_set_too_large_for_memory_is_refused_after_one_image(tmp_path, monkeypatch):
    write_images(tmp_path, "a/1.png")
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "empty.png").touch()
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=500))
    with pytest.raises(ValueError, match=r"memory.*image_size"):
        mh.load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("train", "test"), [("train", "test"), ("Training", "val"), ("x/train_set", "x/test_set")]
)
def test_split_directories_inside_classes_are_respected(tmp_path, train, test):
    names = [f"ant/{train}", f"bee/{train}", f"cat/{train}", f"ant/{test}", f"owl/{test}"]
    write_images(tmp_path, *(f"{name}/1.png" for name in names))
    dataset = mh.load_dataset(tmp_path)
    assert get_class_by_pixel_value(dataset, dataset.train) == {0: "ant", 1: "bee", 2: "cat"}
    assert get_class_by_pixel_value(dataset, dataset.test) == {3: "ant", 4: "owl"}


def test_a_test_only_class_is_accepted_if_distinct_or_confirmed(tmp_path):
    write_images(tmp_path, "train/dog/1.png", "test/dog/1.png", "test/owl/1.png", "test/dogs/1.png")
    (tmp_path / "train" / "dogs").mkdir()
    assert mh.load_dataset(tmp_path).classes == ("dog", "dogs", "owl")


def test_copies_in_any_lossless_format_stay_in_one_split(tmp_path):
    names = {f"{i % 2}/{i}.{suffix}": i for i in range(20) for suffix in ("png", "bmp")}
    save_arrays(tmp_path, {name: np.full((4, 4), i, np.uint8) for name, i in names.items()})
    dataset = mh.load_dataset(tmp_path)
    assert not np.isin(dataset.test.pixels, dataset.train.pixels).any()
    assert dataset.test.labels.bincount().tolist() == [4, 4]


def test_an_undeclared_bit_depth_must_be_given(tmp_path):
    save_arrays(
        tmp_path, {f"{i % 2}/{i}.png": np.full((4, 4), 4095 - 16 * i, "u2") for i in range(6)}
    )
    with pytest.raises(ValueError, match=r"(?s)6 of its 6.*bit_depth"):
        mh.load_dataset(tmp_path)
    assert mh.load_dataset(tmp_path, bit_depth=12).train.pixels.min() >= 250


def test_a_dark_image_among_full_range_images_is_read_as_16_bits(tmp_path):
    values = {"a/1.png": 60000, "a/2.png": 50000, "a/3.png": 1000, "b/1.png": 40000}
    save_arrays(tmp_path, {name: np.full((4, 4), value, "u2") for name, value in values.items()})
    dataset = mh.load_dataset(tmp_path)
    actual = get_class_by_pixel_value(dataset, dataset.train, dataset.test)
    assert actual == {value >> 8: name[0] for name, value in values.items()}
    save_arrays(tmp_path, {"c/1.png": np.full((4, 4), 1000, "u2")})
    with pytest.raises(ValueError, match="1 of its 5"):
        mh.load_dataset(tmp_path)


def test_an_empty_source_is_not_the_working_directory(tmp_path, monkeypatch):
    write_images(tmp_path, "a/1.png", "b/1.png")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="source is empty"):
        mh.load_dataset("")
