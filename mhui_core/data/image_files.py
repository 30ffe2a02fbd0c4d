"""Find image files, and decode them to upright 8-bit images."""

from collections.abc import Callable, Iterator
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError

from mhui_core.data.bit_depth import convert_to_8_bits
from mhui_core.utils.files import escape_control_characters

# Pillow supports more formats, but runs external programs for some of them.
FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF")
SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".webp", ".tif", ".tiff", ".gif"}
SUFFIXES |= {".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".apng", ".mpo"}
SUFFIXES |= {".heic", ".heif", ".jxl"}  # Unsupported; listed to be reported instead of skipped.
SYSTEM_NAMES = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
MAX_PIXELS = 160_000_000
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Size = tuple[int, int]
"""(height, width) in pixels."""


class UnreadableImageError(ValueError):
    """The file at `path` cannot be decoded, for `reason`."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(escape_control_characters(f"{path}: {reason}"))
        self.reason = reason


class Frame(NamedTuple):
    """One decoded frame of an image file."""

    image: Image.Image
    """Upright; mode RGB, or RGBA if any pixel is transparent."""
    bit_depth: int
    """Of the stored samples; 8 for any depth up to 8."""
    is_reoriented: bool
    """Whether an EXIF orientation tag rotated or mirrored the stored pixels."""


def find_images(
    directory: Path,
    on_error: Callable[[Path, OSError], object] | None = None,
    _ancestors: tuple[Path, ...] = (),
) -> Iterator[Path]:
    """Yield the image files under `directory` in name order, except hidden and system files.

    Symlinks are followed unless they lead to an ancestor. A directory that cannot be listed is
    passed to `on_error` with its exception, which is raised by default.
    """
    resolved = directory.resolve()
    if any(ancestor.is_relative_to(resolved) for ancestor in _ancestors):
        return
    try:
        paths = sorted(directory.iterdir(), key=lambda path: path.name)
    except OSError as error:
        if on_error is None:
            raise
        on_error(directory, error)
        return
    for path in paths:
        if path.name.startswith(".") or path.name in SYSTEM_NAMES:
            continue
        if path.is_dir():
            yield from find_images(path, on_error, (*_ancestors, resolved))
        elif path.suffix.lower() in SUFFIXES:
            yield path


def read_frames(path: Path, bit_depth: int | None = None) -> Iterator[Frame]:
    """Yield each frame of the file at `path`, or raise UnreadableImageError.

    `bit_depth` is the number of bits in use in a 16-bit file that does not declare it.
    """
    try:
        if not path.is_file():
            raise ValueError("not a regular file, or a broken or looping symlink")
        with Image.open(path, formats=FORMATS) as header:
            header.verify()  # Decoding alone skips a PNG's checksums.
        content = path.read_bytes()
        for image in ImageSequence.Iterator(Image.open(BytesIO(content), formats=FORMATS)):
            yield _decode_frame(image, content, bit_depth)
    except UnidentifiedImageError:
        reason = f"corrupt, or not a supported variant of {', '.join(FORMATS)}"
        raise UnreadableImageError(path, reason) from None
    except Image.DecompressionBombError:
        raise UnreadableImageError(path, f"larger than {MAX_PIXELS // 10**6} megapixels") from None
    except Exception as error:  # The decoders raise exceptions of many types.
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UnreadableImageError(path, reason) from error


def convert_to_pixels(
    image: Image.Image, size: Size | None = None, channels: int = 3
) -> np.ndarray:
    """Return `image` composited on white, as uint8 with shape (height, width, `channels`).

    It is scaled to cover `size` and center-cropped.
    """
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    image = image.convert("L" if channels == 1 else "RGB")
    if size and size != image.size[::-1]:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BICUBIC)
    return np.atleast_3d(np.asarray(image))


def _decode_frame(source: Image.Image, content: bytes, bit_depth: int | None) -> Frame:
    if source.width * source.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if source.format != "TIFF":
        source.load()  # A PNG's EXIF chunk can follow its pixels.
    transpose = _get_exif_transpose(source)
    image, bit_depth = convert_to_8_bits(source, content, bit_depth)
    is_upright = image.format == "TIFF"  # Pillow's TIFF decoder applies the orientation itself.
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    if image.mode == "RGBA" and image.getchannel("A").getextrema() == (255, 255):
        image = image.convert("RGB")
    if transpose is not None and not is_upright:
        image = image.transpose(transpose)
    return Frame(image, bit_depth, transpose is not None)


def _get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose also serializes every other tag, which fails if one is mistyped.
    try:
        return TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Corrupt metadata does not make the pixels unreadable.
        return None
