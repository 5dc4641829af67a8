"""Images as rows, messages and tools give them: finding their bytes, and decoding those.

Only a row may name a file or a URL in text. Anywhere else the model may have written that text.
"""

import base64
import binascii
import hashlib
import io
import re
import urllib.request
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from tailrace.core.errors import describe, shorten

MAX_PIXELS = 89_478_485
"""Where Pillow begins to warn of a decompression bomb."""
MAX_BYTES = 128 << 20
FETCH_TIMEOUT_S = 60
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_KEYS = ("bytes", "image", "image_url", "url", "base64", "data", "source", "path")
"""The keys under which a part or a column's value has its image, the most direct first."""
_RESIZING = ("min_pixels", "max_pixels", "resized_height", "resized_width")
# How the files of these formats begin in base64.
_BASE64 = re.compile(r"(iVBORw0K|/9j/|UklGR|R0lGOD|Qk|SUkqA|TU0AK|AAAA)[\w+/=\s-]{30,}")
_FILE = re.compile(rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP", re.DOTALL)
_TOO_LARGE = f"it has over {MAX_PIXELS:,} pixels; scale it down"


class ImageError(ValueError):
    """An image that cannot be shown to the model. Its text is meant for the user."""


@dataclass(frozen=True, slots=True)
class RowOrigin:
    """Where a row's images may come from."""

    folder: Path
    """That to which a path is relative."""
    may_fetch: bool


def content_of(given: Any) -> Any:
    """The image within a part of a message or a column's value; None if it is a placeholder."""
    while isinstance(given, dict):
        if key := next((each for each in _RESIZING if given.get(each)), None):
            raise ImageError(f"an image has its own {key}; set it for all in model.processor")
        values = (given.get(key) for key in _KEYS)
        given = next((each for each in values if not _is_empty(each)), None)
    return None if _is_empty(given) else given


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | bytes) and not value)


def is_pixels(value: Any) -> bool:
    """Whether the value is a PIL image, or an array of bytes in rows, columns and colours."""
    if isinstance(value, Image.Image):
        return True
    is_array = hasattr(value, "__array_interface__") and str(getattr(value, "dtype", "")) == "uint8"
    return is_array and len(value.shape) == 3 and value.shape[2] in (3, 4)


def is_image_file(value: Any) -> bool:
    """Whether the value is the bytes of a PNG, JPEG, GIF or WebP file, judged by how they begin."""
    return isinstance(value, bytes) and bool(_FILE.match(value))


def read_image(given: Any, origin: RowOrigin | None) -> bytes | Image.Image:
    """An image's file, or its pixels if it was given as such. `origin` is that of its row."""
    if given is None:
        raise ImageError("the part is only a placeholder; put the image into it")
    if is_pixels(given):
        return given if isinstance(given, Image.Image) else Image.fromarray(given)
    if isinstance(given, str):
        given = _from_text(given.strip(), origin)
    if isinstance(given, Path):
        given = _read_file(given)
    if not isinstance(given, bytes | bytearray):
        raise ImageError(f"{shorten(repr(given), 60)} is not a file's bytes, a path or a data: URL")
    if len(given) > MAX_BYTES:
        raise ImageError(f"it has over {MAX_BYTES >> 20} MiB; scale it down")
    return bytes(given)


def _from_text(text: str, origin: RowOrigin | None) -> bytes | Path:
    start = text[:8].lower()
    if start.startswith("data:") or _BASE64.fullmatch(text):
        try:
            return base64.urlsafe_b64decode(text.rpartition(",")[2] + "==")
        except (binascii.Error, ValueError):
            raise ImageError("its base64 is damaged") from None
    if origin is None:
        raise ImageError(
            "in an episode no file or URL is read that text names, since the model may have "
            "written it; give a PIL image, bytes, a data: URL or a pathlib.Path"
        )
    if start.startswith(("http://", "https://")):
        return _fetch(text, origin)
    if start.startswith("file://"):
        text = urllib.request.url2pathname(text[len("file://") :])
    return origin.folder / text.replace("\\", "/")


def _read_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise ImageError(f"there is no file {shorten(str(path), 300)}")
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ImageError(f"cannot read {shorten(str(path), 300)}: {error.strerror}") from None


def _fetch(url: str, origin: RowOrigin) -> bytes:
    shown = shorten(re.sub(r"(?<=//)[^/]*@|\?.*", "", url), 200)  # Without a password or a token.
    if not origin.may_fetch:
        raise ImageError(f"it is the URL {shown}; download it, or set data.fetch_images=true")
    try:
        with urllib.request.urlopen(url, timeout=FETCH_TIMEOUT_S) as response:
            return bytes(response.read(MAX_BYTES + 1))
    except OSError as error:
        raise ImageError(f"cannot fetch {shown}: {describe(error)[:200]}") from None
    except (HTTPException, ValueError) as error:  # Their text would repeat the whole URL.
        raise ImageError(f"cannot fetch {shown}: {type(error).__name__}") from None


@contextmanager
def _opened(image: bytes | Image.Image) -> Iterator[Image.Image]:
    """Reads a file's header. What goes wrong in decoding within the block is an ImageError."""
    try:
        if isinstance(image, bytes):
            image = Image.open(io.BytesIO(image), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image
    except Image.DecompressionBombError:
        raise ImageError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise ImageError(f"it is not a file in any of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise ImageError(f"it is damaged: {describe(error)[:200]}") from None


warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # It is refused.


def _orientation(image: Image.Image) -> int:
    return int(image.getexif().get(ExifTags.Base.Orientation) or 1)


def upright_size(given: bytes | Image.Image) -> tuple[int, int]:
    """The width and height as `normalized` would give them, mostly without decoding."""
    with _opened(given) as image:
        # Asking a PNG for its orientation decodes it, unless that was among its first chunks.
        may_turn = image.format == "JPEG" or "exif" in image.info
        turns = may_turn and _orientation(image) in (5, 6, 7, 8)
        return (image.height, image.width) if turns else image.size


def digest_of(given: bytes | Image.Image) -> bytes:
    """A hash by which the same image is known again, at less cost than `normalized`."""
    if isinstance(given, bytes):
        return hashlib.sha256(given).digest()
    with _opened(given) as image:
        pixels, clear = image.tobytes(), image.info.get("transparency")
        form = image.mode, image.size, image.getpalette(None), clear, _orientation(image)
        return hashlib.sha256(repr(form).encode() + pixels).digest()


def check_image(given: bytes | Image.Image) -> None:
    with _opened(given) as image:
        image.load()


def normalized(given: bytes | Image.Image) -> tuple[bytes, tuple[int, int], str]:
    """An upright, opaque RGB file, from which every reader gets the same pixels.

    Returns its bytes, size and suffix. What was transparent is white.
    """
    with _opened(given) as image:
        image.load()
        is_plain = image.mode == "RGB" and not image.has_transparency_data
        is_usual = image.format in ("PNG", "JPEG") and not getattr(image, "is_animated", False)
        if isinstance(given, bytes) and is_plain and is_usual and _orientation(image) == 1:
            return given, image.size, str(image.format).lower()
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):
            image = _with_eight_bits(image)
        opaque, colours = Image.new("RGB", image.size, "white"), image.convert("RGBA")
        opaque.paste(colours, mask=colours)
        opaque.save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue(), image.size, "png"


def _with_eight_bits(image: Image.Image) -> Image.Image:
    """Scales wide or fractional shades of grey to a byte, where `convert` would clip them."""
    shades = image.convert("F")
    highest: Any = shades.getextrema()[1]
    white = 1 if image.mode == "F" and highest <= 1 else max(highest, 255)
    return shades.point(lambda value: value * (255 / white)).convert("L")
