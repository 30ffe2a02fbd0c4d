"""Reduce images with more than 8 bits per sample to 8 bits.

Pillow clips such grayscale images, and drops the low byte of color samples. Both are wrong for
the 8 to 14 bits that cameras store in a 16-bit file.
"""

import re

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile
lazy import imagecodecs

# 16-bit samples that are all below this may be a dark image, or data of up to 14 bits.
MIN_FULL_RANGE_MAXIMUM = 2**14
NETPBM_16_BIT_HEADER = re.compile(rb"P\d(\s+(#.*\n\s*)*\d+){2}\s+(#.*\n\s*)*65535\s")


class AmbiguousBitDepthError(ValueError):
    """The samples do not determine which value is white."""


def convert_to_8_bits(
    image: Image.Image, content: bytes, bit_depth: int | None
) -> tuple[Image.Image, int]:
    """Return the current frame of `image` in 8 bits, and the bit depth of its samples.

    `image` is opened on the bytes `content`. `bit_depth` applies where the file declares none.
    A frame of up to 8 bits is `image` itself.
    """
    samples = _decode_samples(image, content)
    if samples is None:
        return image, 8
    tags = image.tag_v2 if isinstance(image, TiffImageFile) else {}
    color_count = len(image.mode.removesuffix("A")) if samples.shape[2] > 2 else 1
    color, alpha = samples[..., :color_count], samples[..., color_count:][..., :1]
    if samples.dtype.kind == "f":
        if not 0 <= color.min() <= color.max() <= 1:
            raise ValueError(f"{_describe_range(color)}, so white is unknown; scale them to [0, 1]")
        pixels, bit_depth = np.rint(255 * color).astype(np.uint8), 32
    else:
        bit_depth = _get_declared_depth(image, content, color) or bit_depth or infer_depth(color)
        pixels = discard_low_bits(color, bit_depth)
    if tags.get(Tag.PhotometricInterpretation) == 0:  # WhiteIsZero
        pixels = 255 - pixels
    mode = "L" if color_count == 1 else image.mode.removesuffix("A")
    if image.mode == "RGBA":
        # Alpha can span all 16 bits beside color samples that do not.
        alpha = discard_low_bits(alpha, bit_depth if int(alpha.max()) < 2**bit_depth else 16)
        mode += "a" if tags.get(Tag.ExtraSamples) == (1,) else "A"  # "a" is premultiplied.
        pixels = np.dstack([pixels, alpha])
    elif "transparency" in image.info:
        is_opaque = (color != image.info["transparency"]).any(2)
        mode, pixels = f"{mode}A", np.dstack([pixels, 255 * is_opaque.astype(np.uint8)])
    result = Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes())
    return result.convert("RGBA") if mode == "RGBa" else result, bit_depth


def infer_depth(samples: np.ndarray) -> int:
    """Return 16 if the integer `samples` evidently use 16 bits; otherwise raise ValueError."""
    if samples.min() < 0 or samples.max() >= 2**16:
        raise ValueError(f"{_describe_range(samples)}, so white is unknown; save 8 or 16 bits")
    # 65535 can mark defective pixels at any depth. 8 bits scaled to 16 are multiples of 257.
    if (maximum := samples.max()) == 2**16 - 1:
        maximum = np.where(samples == maximum, 0, samples).max()
    is_full_range = maximum >= MIN_FULL_RANGE_MAXIMUM or not (samples % 257).any()
    if is_full_range and samples.dtype.name == "uint16":
        return 16
    raise AmbiguousBitDepthError(
        f"{_describe_range(samples)}, so the bit depth is ambiguous; scale white to 255 in 8 bits "
        "or to 65535 in 16 bits, or pass bit_depth to load_dataset"
    )


def discard_low_bits(samples: np.ndarray, bit_depth: int) -> np.ndarray:
    """Return the highest 8 of the `bit_depth` bits of the integer `samples`, as uint8."""
    if samples.min() < 0 or int(samples.max()) >= 2**bit_depth:
        raise ValueError(f"{_describe_range(samples)}, outside the range of {bit_depth} bits")
    return np.asarray(samples >> (bit_depth - 8), np.uint8)


def _describe_range(samples: np.ndarray) -> str:
    return f"{samples.dtype.name} pixels span {samples.min():g} to {samples.max():g}"


def _decode_samples(image: Image.Image, content: bytes) -> np.ndarray | None:
    """Return shape (height, width, samples), or None if Pillow's 8-bit decoding is correct."""
    if isinstance(image, TiffImageFile):
        if np.max(image.tag_v2.get(Tag.BitsPerSample, 1)) <= 8:
            if np.max(image.tag_v2.get(Tag.SampleFormat, 1)) == 2 and np.asarray(image).max() > 127:
                raise ValueError("int8 pixels are negative, so black is unknown; save uint8")
            return None
        if image.mode == "CMYK":  # Only Pillow decodes it, and only the high byte.
            if np.asarray(image).max() < MIN_FULL_RANGE_MAXIMUM >> 8:
                raise ValueError("16-bit CMYK with an ambiguous bit depth; save it in 8 bits")
            return None
        samples = np.atleast_3d(imagecodecs.tiff_decode(content, index=image.tell()))
        is_planar = image.tag_v2.get(Tag.PlanarConfiguration) == 2 and len(image.getbands()) > 1
        return samples.transpose(1, 2, 0) if is_planar else samples
    if image.mode.startswith(("I", "F")):
        samples = np.atleast_3d(np.asarray(image))
        return samples if image.mode == "F" else samples.astype(np.uint16)
    if image.format == "PNG" and content[24] == 16:  # The bit depth field of the IHDR chunk.
        if getattr(image, "is_animated", False):
            raise ValueError("animated PNG with 16-bit color is not supported; save 8 bits")
        return np.asarray(imagecodecs.png_decode(content))
    if image.mode == "RGB" and (header := NETPBM_16_BIT_HEADER.match(content)):
        raster, count = content[header.end() :], 3 * image.width * image.height
        if content.startswith(b"P3"):  # The samples are decimal text.
            raster = np.array(re.sub(rb"#.*", b"", raster).split(), ">u2").tobytes()
        return np.frombuffer(raster, ">u2", count).reshape(image.height, -1, 3)
    return None


def _get_declared_depth(image: Image.Image, content: bytes, color: np.ndarray) -> int | None:
    """Return the bit depth that the file's metadata gives for the stored samples, if any."""
    maximum = int(color.max())
    if isinstance(image, TiffImageFile):
        if (depth := int(np.max(image.tag_v2[Tag.BitsPerSample]))) < 16:
            return depth
        # Some writers store the image's own maximum in this tag, or 65535 regardless of the data.
        white = int(np.max(image.tag_v2.get(Tag.MaxSampleValue, 0)))
        return next((n for n in range(8, 16) if maximum <= white == 2**n - 1), None)
    if image.format == "PPM":
        # Pillow scales any other declared maximum to 65535.
        return None if NETPBM_16_BIT_HEADER.match(content) else 16
    offset = content.find(b"sBIT", 0, content.find(b"IDAT"))
    if offset < 0 or not 8 <= (depth := content[offset + 4]) < 16:
        return None
    # PNG requires samples scaled to 16 bits. Unscaled ones show in bits that scaling leaves empty.
    if maximum >= 2**depth:
        return 16
    return depth if (color % 2 ** (16 - depth) > 1).any() else None
