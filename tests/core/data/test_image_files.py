import os
import struct
import zlib
from io import BytesIO

import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from mhui_core.data import image_files
from mhui_core.data.image_files import (
    UnreadableImageError,
    convert_to_pixels,
    find_images,
    read_frames,
)

# Few enough colors for a palette.
COLOR = np.random.default_rng(0).integers(256, size=(10, 12, 3), dtype=np.uint8)
GRAY = COLOR[..., 0]


def read_pixels(path, bit_depth=None):
    return convert_to_pixels(next(read_frames(path, bit_depth)).image)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("images") / "image"


@st.composite
def generate_pixels(draw, channel_counts=(1, 3)):
    """Draw uint8 pixels, (height, width, channels), that include a bright odd value."""
    shape = draw(st.integers(1, 9)), draw(st.integers(2, 9)), draw(st.sampled_from(channel_counts))
    pixels = np.random.default_rng(draw(st.integers(0, 99))).integers(256, size=shape, dtype="u1")
    pixels[0, 0] = 255
    return pixels


def expand_depth(pixels, depth):
    """Return uint8 `pixels` as uint16 in which white is 2**`depth` - 1."""
    pixels = pixels.astype(np.uint16)
    return pixels << (depth - 8) | pixels >> (16 - depth)


def expand_to_rgb(pixels):
    return np.broadcast_to(pixels, (*pixels.shape[:2], 3))


def encode_png(samples, **chunks):
    content = bytes(imagecodecs.png_encode(samples))
    for name, data in chunks.items():
        body = name.encode() + data
        chunk = struct.pack(">I", len(data)) + body + struct.pack(">I", zlib.crc32(body))
        content = content[:33] + chunk + content[33:]  # After the signature and IHDR.
    return content


def encode_tiff(samples, byte_order="<", **tags):
    """Return an uncompressed single-strip TIFF file, in which each of `tags` is one SHORT."""
    height, width, channels = samples.shape
    data = samples.astype(samples.dtype.newbyteorder(byte_order)).tobytes()
    tags = {
        "ImageWidth": width,
        "ImageLength": height,
        "BitsPerSample": 8 * samples.itemsize,
        "PhotometricInterpretation": 1 if channels < 3 else 2,
        "StripOffsets": 8,
        "SamplesPerPixel": channels,
        "StripByteCounts": len(data),
        "SampleFormat": 3 if samples.dtype.kind == "f" else 1,
    } | tags
    entries = sorted((Tag[name], 3, 1, value) for name, value in tags.items())
    header = {"<": b"II", ">": b"MM"}[byte_order] + struct.pack(
        f"{byte_order}HI", 42, 8 + len(data)
    )
    directory = b"".join(struct.pack(f"{byte_order}HHIH2x", *entry) for entry in entries)
    return header + data + struct.pack(f"{byte_order}H", len(entries)) + directory + bytes(4)


def encode_netpbm(samples, maximum=65535):
    height, width, channels = samples.shape
    header = f"P{5 if channels == 1 else 6}\n# comment\n{width} {height}\n{maximum}\n"
    return header.encode() + samples.astype(">u2").tobytes()


ENCODERS = st.sampled_from(
    [
        encode_png,
        encode_tiff,
        encode_netpbm,
        lambda x: encode_tiff(x, ">"),
        lambda x: imagecodecs.tiff_encode(
            x.transpose(2, 0, 1).copy() if x.shape[2] == 3 else x[..., 0],
            photometric=2 if x.shape[2] == 3 else 1,
            planarconfig=2 if x.shape[2] == 3 else 1,
            compression="deflate",
        ),
    ]
)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("é ü.PNG", "RGB"),
        ("a.bmp", "RGB"),
        ("a.webp", "RGB"),
        ("a.TIFF", "RGB"),
        ("a.tif", "CMYK"),
        ("a.ppm", "RGB"),
        ("a.png", "RGBA"),
        ("a.png", "P"),
        ("a.gif", "P"),
    ],
)
def test_color_files_give_the_pixels_of_an_rgb_png(tmp_path, name, mode):
    image = Image.fromarray(COLOR).convert(mode, palette=Image.Palette.ADAPTIVE)
    image.save(tmp_path / name, lossless=True)
    assert np.array_equal(read_pixels(*find_images(tmp_path)), COLOR)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", GRAY),
        ("a.png", np.dstack([GRAY, 0 * GRAY + 255])),
        ("a.png", GRAY.astype(np.uint16) * 257),
        ("a.pgm", GRAY.astype(np.uint16) * 257),
        ("a.tif", (GRAY.astype(np.uint16) * 256).astype(">u2")),
        ("a.tif", (GRAY / 255).astype(np.float32)),
    ],
)
def test_grayscale_files_of_any_depth_give_three_equal_channels(tmp_path, name, values):
    Image.fromarray(values).save(tmp_path / name)
    assert np.array_equal(read_pixels(tmp_path / name), np.dstack([GRAY] * 3))


def test_transparency_is_composited_on_white(tmp_path):
    Image.fromarray(np.dstack([0 * COLOR, GRAY])).save(tmp_path / "a.png")
    assert np.array_equal(read_pixels(tmp_path / "a.png")[..., 1], 255 - GRAY)


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp", "webp", "tif", "gif"])
@pytest.mark.parametrize("fraction", [0, 0.1, 0.9])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_truncated_image_is_named(tmp_path, suffix, fraction):
    Image.fromarray(COLOR).save(path := tmp_path / f"cut.{suffix}")
    os.truncate(path, int(fraction * path.stat().st_size))
    with pytest.raises(UnreadableImageError, match=f"cut.{suffix}: ."):
        read_pixels(path)


def test_pixels_with_no_known_white_and_huge_images_are_refused(tmp_path, monkeypatch):
    Image.fromarray(GRAY.astype(np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(UnreadableImageError, match="white is unknown"):
        read_pixels(tmp_path / "a.tif")
    monkeypatch.setattr(image_files, "MAX_PIXELS", 100)
    with pytest.raises(UnreadableImageError, match="megapixels"):
        read_pixels(tmp_path / "a.tif")


def test_a_symlink_to_an_ancestor_is_not_followed(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "1.png").touch()
    (tmp_path / "a" / "above").symlink_to(tmp_path.parent)
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    assert list(find_images(tmp_path)) == [tmp_path / "a" / "1.png"]


def test_resizing_crops_the_centre_and_does_not_stretch():
    wide = np.zeros((20, 80), np.uint8)
    wide[:, 20:60] = 200
    assert np.unique(convert_to_pixels(Image.fromarray(wide), (10, 10))).tolist() == [200]


@given(
    generate_pixels(),
    st.sampled_from(["1", "L", "LA", "P", "RGB", "RGBA"]),
    st.sampled_from(["PNG", "TIFF"]),
)
def test_every_8_bit_mode_gives_its_rgb_conversion(path, pixels, mode, file_format):
    image = Image.fromarray(expand_to_rgb(pixels)).convert(mode)
    image.save(path, file_format)
    assert np.array_equal(read_pixels(path), image.convert("RGB"))


@given(generate_pixels(), ENCODERS)
def test_full_range_16_bit_files_give_their_high_byte(path, pixels, encode):
    path.write_bytes(encode(expand_depth(pixels, 16)))
    assert np.array_equal(read_pixels(path), expand_to_rgb(pixels))


@given(generate_pixels(), ENCODERS, st.integers(8, 14))
def test_an_undeclared_low_depth_raises_unless_it_is_given(path, pixels, encode, depth):
    path.write_bytes(encode(expand_depth(pixels, depth)))
    with pytest.raises(UnreadableImageError, match="bit_depth"):
        read_pixels(path)
    assert np.array_equal(read_pixels(path, depth), expand_to_rgb(pixels))


@given(generate_pixels(), st.integers(9, 15))
def test_a_declared_depth_is_applied(path, pixels, depth):
    samples, significant_bits = expand_depth(pixels, depth), bytes([depth] * pixels.shape[2])
    for content in [
        encode_png(expand_depth(pixels, 16), sBIT=significant_bits),
        encode_tiff(samples, MaxSampleValue=2**depth - 1),
        encode_netpbm(samples, 2**depth - 1),
        *([encode_png(samples, sBIT=significant_bits)] if depth < 15 else []),
    ]:
        path.write_bytes(content)
        np.testing.assert_allclose(read_pixels(path), expand_to_rgb(pixels).astype(int), atol=1)


def test_packed_12_bit_tiff_is_scaled(path):
    samples = expand_depth(GRAY, 12).astype(">u2")
    bits = np.unpackbits(samples.view("u1")).reshape(-1, 16)[:, 4:]
    packed = np.packbits(bits).reshape(len(GRAY), -1, 1)
    path.write_bytes(encode_tiff(packed, ImageWidth=GRAY.shape[1], BitsPerSample=12))
    assert np.array_equal(read_pixels(path)[..., 0], GRAY)


@given(generate_pixels([1]), st.sampled_from("<>"))
def test_white_is_zero_is_inverted_at_every_depth(path, pixels, byte_order):
    for samples in (pixels, expand_depth(pixels, 16), (pixels / 255).astype(np.float32)):
        path.write_bytes(encode_tiff(samples, byte_order, PhotometricInterpretation=0))
        assert np.array_equal(read_pixels(path), expand_to_rgb(255 - pixels))


@given(generate_pixels())
def test_a_16_bit_transparent_color_matches_all_16_bits(path, pixels):
    samples = np.full(pixels.shape, 0x8001, np.uint16)
    samples[0, 0] = 0x8000
    path.write_bytes(encode_png(samples, tRNS=samples[0, 0].astype(">u2").tobytes()))
    expected = np.full(pixels.shape, 0x80)
    expected[0, 0] = 255
    assert np.array_equal(read_pixels(path), expand_to_rgb(expected))


@given(generate_pixels([2, 4]), st.sampled_from([12, 16]))
def test_a_16_bit_alpha_channel_gives_the_8_bit_result(path, pixels, depth):
    expected = convert_to_pixels(Image.fromarray(pixels).convert("RGBA"))
    samples = expand_depth(pixels, depth)
    contents = [encode_png(samples)]
    if pixels.shape[2] == 4:
        contents.append(encode_tiff(samples, ExtraSamples=2))
    for content in contents:
        path.write_bytes(content)
        assert np.array_equal(read_pixels(path, depth), expected)


@pytest.mark.parametrize(
    "tags", [{"PhotometricInterpretation": 5}, {"ExtraSamples": 0}, {"ExtraSamples": 1}]
)
def test_four_sample_tiff_is_the_same_in_8_and_16_bits(path, tags):
    pixels = np.dstack([COLOR // 2, 128 + GRAY // 2])
    path.write_bytes(encode_tiff(pixels, **tags))
    expected = read_pixels(path)
    path.write_bytes(encode_tiff(expand_depth(pixels, 16), **tags))
    assert np.array_equal(read_pixels(path), expected)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once_and_reported(path, orientation):
    image = Image.fromarray(COLOR)
    image.getexif()[Tag.Orientation] = orientation
    contents = [encode_tiff(expand_depth(COLOR, 16), Orientation=orientation)]
    for file_format in ("PNG", "WEBP", "TIFF"):
        image.save(buffer := BytesIO(), file_format, exif=image.getexif(), lossless=True)
        contents.append(buffer.getvalue())
    for content in contents:
        path.write_bytes(content)
        (frame,) = read_frames(path)
        assert np.array_equal(frame.image, ImageOps.exif_transpose(image))
        assert frame.is_reoriented == (orientation != 1)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tag", ["Make", "XResolution", "ResolutionUnit", "ExifOffset", "GPSInfo"])
def test_a_mistyped_exif_tag_does_not_affect_the_pixels(path, tag):
    Image.fromarray(COLOR).save(path, "JPEG")
    expected = np.rot90(read_pixels(path), -1)
    for field_type in range(1, 14):
        entries = struct.pack(
            "<HHIIHHI4s", Tag.Orientation, 3, 1, 6, Tag[tag], field_type, 1, b"\x08"
        )
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
        Image.fromarray(COLOR).save(path, "JPEG", exif=exif)
        assert np.array_equal(read_pixels(path), expected)


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "WEBP", "GIF"])
def test_every_frame_is_read(path, file_format):
    first, *others = (Image.fromarray(np.roll(GRAY, shift)) for shift in range(3))
    first.save(path, file_format, save_all=True, append_images=others, lossless=True)
    actual = [np.asarray(frame.image)[..., 0] for frame in list(read_frames(path))]
    assert np.array_equal(actual, [first, *others])


def test_a_defective_pixel_does_not_make_12_bits_load_as_black(path):
    samples = expand_depth(GRAY, 12)
    samples[0, 0] = 2**16 - 1
    path.write_bytes(encode_png(samples))
    with pytest.raises(UnreadableImageError, match="ambiguous"):
        read_pixels(path)


def test_12_bits_in_a_plain_text_ppm_need_a_bit_depth(path):
    samples = " ".join(map(str, expand_depth(COLOR, 12).ravel()))
    path.write_text(f"P3 12 10 65535\n{samples}\n")
    with pytest.raises(UnreadableImageError, match="ambiguous"):
        read_pixels(path)
    np.testing.assert_array_equal(read_pixels(path, 12), COLOR)


def test_negative_8_bit_samples_do_not_wrap_to_white(path):
    path.write_bytes(imagecodecs.tiff_encode(GRAY.view(np.int8).copy()))
    with pytest.raises(UnreadableImageError, match="negative"):
        read_pixels(path)
