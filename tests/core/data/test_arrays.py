from hashlib import sha256

import numpy as np
import pytest

import mhui_core as mh
from mhui_core.data import loading


@pytest.fixture
def save_npz(make_arrays, tmp_path):
    def save(**overrides):
        arrays = make_arrays()
        arrays |= {key: override(arrays.get(key)) for key, override in overrides.items()}
        np.savez(tmp_path / "custom.npz", **{k: v for k, v in arrays.items() if v is not None})
        return tmp_path / "custom.npz"

    return save


def test_keras_style_labels_and_grayscale_images_are_read(save_npz):
    def to_grayscale(pixels):
        return pixels[..., 0]

    dataset = mh.load_dataset(
        save_npz(
            x_train=to_grayscale, x_test=to_grayscale, y_train=lambda y: y[:, None].astype("u1")
        )
    )
    assert dataset.train.floats().shape == (120, 3, 8, 8)
    assert dataset.train.labels[:4].tolist() == [0, 1, 2, 0]


def test_a_class_missing_from_one_split_does_not_shift_labels(save_npz):
    dataset = mh.load_dataset(save_npz(y_train=lambda y: 10 * (y + 1), y_test=lambda y: 0 * y + 30))
    assert dataset.classes == ("10", "20", "30")
    assert dataset.test.labels.unique().tolist() == [2]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"y_test": lambda _: None}, "lacks y_test"),
        ({"x_train": lambda _: None, "y_train": lambda _: None}, "lacks x_train.*holds x_test"),
        ({"train_images": lambda _: np.zeros(1)}, "x_train and train_images"),
        ({"x_train": lambda x: x / 127.5 - 1}, "x_train spans -0.*before any normalisation"),
        ({"x_train": lambda x: x / 100}, "x_train spans 0"),
        ({"x_train": lambda x: x / 255 / 255}, "twice"),
        ({"x_test": lambda x: x * np.nan}, "x_test holds NaN"),
        ({"x_test": lambda x: x[:0]}, "one or more images"),
        ({"x_test": lambda x: x[:, :5]}, "differ in size"),
        ({"x_train": lambda x: x.reshape(120, -1)}, "reshape each flat row"),
        ({"y_train": lambda y: y + 0.5}, "y_train must hold"),
        ({"y_train": lambda y: y.astype(str)}, "names in one split"),
        ({"y_train": lambda y: 0 * y, "y_test": lambda y: 0 * y}, "only one class"),
        ({"y_train": lambda y: y[:5]}, "has 5 labels"),
        ({"y_train": lambda y: 1 - np.eye(3)[y]}, "one-hot row"),
        ({"y_train": lambda y: y - 1, "y_test": lambda y: y - 1}, "'-1'"),
        ({"y_test": lambda y: 0 * y - 1}, "'-1'"),
        ({"y_train": lambda y: np.where(y, y, -100)}, "'-100'"),
        ({"y_train": lambda y: (y - 1).astype(str), "y_test": lambda y: y.astype(str)}, "'-1'"),
        ({"y_train": lambda y: y - 1, "classes": lambda _: np.array([*"abc"])}, "-1 to 2"),
        ({"y_test": lambda y: y + 1}, "'3'.*'0'"),
        ({"x_train": lambda x: x.astype(np.uint16) * 16}, "x_train.*bit_depth"),
        ({"classes": lambda _: np.array(["a", "b"])}, "classes are 0 to 1"),
        ({"classes": lambda _: np.array([{}, {}, {}])}, "allow_pickle"),
    ],
)
def test_invalid_arrays_raise_with_the_path_and_cause(save_npz, overrides, message):
    with pytest.raises(ValueError, match=f"custom.npz.*{message}"):
        mh.load_dataset(save_npz(**overrides))


def test_a_truncated_file_is_named(save_npz):
    path = save_npz()
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match=r"custom\.npz"):
        mh.load_dataset(path)


def test_one_changed_label_overrides_the_checksum(save_npz):
    assert mh.load_dataset(save_npz()).checksum == mh.load_dataset(save_npz()).checksum
    assert (
        mh.load_dataset(save_npz()).checksum != mh.load_dataset(save_npz(y_test=np.flip)).checksum
    )


def test_pilot_images_are_dropped_under_any_file_name(save_npz, make_arrays, monkeypatch):
    monkeypatch.setattr(loading, "PILOT_IMAGE_COUNT", 10)
    monkeypatch.setattr(loading, "PILOT_CHECKSUM", sha256(make_arrays()["x_test"][:10]).hexdigest())
    assert np.array_equal(mh.load_dataset(save_npz()).test.pixels, make_arrays()["x_test"][10:])


@pytest.mark.parametrize(
    ("pixels", "labels"),
    [
        (lambda x: x / 255, lambda y: np.eye(3)[y]),
        (lambda x: (x / 255).astype(np.float16), lambda y: y[None]),
        (lambda x: x.astype(np.float32), lambda y: y.astype(np.float32)),
        (lambda x: x.astype(np.int64), lambda y: y.astype(str)),
        (lambda x: x.astype(np.uint16) * 257, lambda y: y.astype(bytes)),
        (lambda x: x.transpose(0, 3, 1, 2), lambda y: np.eye(3, dtype=bool)[y]),
        (lambda x: np.concatenate([x, 0 * x[..., :1] + 255], axis=3), lambda y: y),
    ],
)
def test_usual_forms_of_arrays_give_the_same_data(save_npz, pixels, labels):
    expected = mh.load_dataset(save_npz()).checksum
    other = save_npz(x_train=pixels, x_test=pixels, y_train=labels, y_test=labels)
    assert mh.load_dataset(other).checksum == expected


@pytest.mark.parametrize(
    "keys",
    [
        "X_train Y_train X_test Y_test",
        "train_images train_labels test_images test_labels",
        "trainX trainY valX valY",
    ],
)
def test_usual_spellings_of_keys_give_the_same_data(make_arrays, colours, tmp_path, keys):
    np.savez(tmp_path / "other.npz", **dict(zip(keys.split(), make_arrays().values(), strict=True)))
    assert mh.load_dataset(tmp_path / "other.npz").checksum == colours.checksum


def test_one_hot_columns_and_given_names_keep_their_numbers(save_npz):
    def encode_one_hot(labels):
        return np.eye(5)[2 * labels]

    def get_names(labels):
        return np.array(["z", "a", "m"])[labels]

    assert (
        mh.load_dataset(save_npz(y_train=encode_one_hot, y_test=encode_one_hot)).test.labels[2] == 4
    )
    named = save_npz(
        y_train=get_names, y_test=get_names, class_names=lambda _: get_names([0, 1, 2])
    )
    assert mh.load_dataset(named).test.labels[:3].tolist() == [0, 1, 2]


def test_one_array_sorted_by_class_gets_a_stratified_split(make_arrays, tmp_path):
    arrays = make_arrays()
    order = arrays["y_train"].argsort()
    np.savez(tmp_path / "all.npz", images=arrays["x_train"][order], labels=arrays["y_train"][order])
    dataset = mh.load_dataset(tmp_path / "all.npz")
    assert dataset.train.labels.bincount().tolist() == [32, 32, 32]
    assert dataset.test.labels.bincount().tolist() == [8, 8, 8]


def test_save_round_trips(colours, tmp_path):
    assert repr(colours) == "Dataset of 120 training and 30 test images, 8×8, in 3 classes"
    colours.save(tmp_path / "copy.npz")
    assert mh.load_dataset(tmp_path / "copy.npz").checksum == colours.checksum


@pytest.mark.parametrize("size", [0, 10**5, (8, 8, 3), "8", 8.5])
def test_an_impossible_image_size_is_refused(save_npz, size):
    with pytest.raises(ValueError, match="image_size is a side"):
        mh.load_dataset(save_npz(), image_size=size)


def test_binary_labels_may_be_minus_one_and_one(save_npz):
    def to_signs(labels):
        return np.where(labels, 1, -1)

    assert mh.load_dataset(save_npz(y_train=to_signs, y_test=to_signs)).classes == ("-1", "1")


@pytest.mark.parametrize("dtype", [np.uint16, np.int16, np.int32])
def test_bit_depth_scales_integer_arrays(save_npz, dtype):
    def to_12_bits(pixels):
        return pixels.astype(dtype) * 16

    expected = mh.load_dataset(save_npz()).checksum
    path = save_npz(x_train=to_12_bits, x_test=to_12_bits)
    assert mh.load_dataset(path, bit_depth=12).checksum == expected
    with pytest.raises(ValueError, match="10 bits"):
        mh.load_dataset(path, bit_depth=10)


def test_overlapping_splits_are_refused_with_the_count(save_npz, make_arrays):
    def copy_training_images(count):
        return lambda x: np.concatenate([make_arrays()["x_train"][:count], x[count:]])

    assert len(mh.load_dataset(save_npz(x_test=copy_training_images(1))).test) == 30
    with pytest.raises(ValueError, match="7 of the 30"):
        mh.load_dataset(save_npz(x_test=copy_training_images(7)))


def test_the_bundled_sample_keeps_its_checksum(sample):
    assert sample.checksum == "717f995ad87f14350afb4fcbb2e3c6b28e397fe91a494095dfdb6ed05fcd2c37"


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32"])
def test_minus_one_in_an_unsigned_type_is_not_a_class(save_npz, dtype):
    with pytest.raises(ValueError, match="'-1' marks unlabelled"):
        mh.load_dataset(save_npz(y_train=lambda y: np.append(y[1:], -1).astype(dtype)))


def test_255_is_a_class_in_binary_labels(save_npz):
    def binarize(labels):
        return np.where(labels, 255, 0).astype("uint8")

    assert mh.load_dataset(save_npz(y_train=binarize, y_test=binarize)).classes == ("0", "255")
