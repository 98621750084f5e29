"""From an image's file to the pixels that the tower reads, within a bound on memory."""

import hashlib
import io
import math
import threading
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from headrace.arrays import Bytes
from headrace.errors import RequestError
from headrace.platform.memory import release_freed_memory
from headrace.sizes import MIB
from headrace.vision.images import Image

if TYPE_CHECKING:
    import PIL.Image

DECODING_BYTES = 256 * MIB

_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"
_LONGEST_SIDE = 65_535
_LEAST_TOKENS = 64  # as in Qwen's preprocessor
_STRIP_PIXELS = 1 << 16
_REMEMBERED = 1024


class ImageDecoder:
    """Any thread may use it, and one image is decoded at a time."""

    def __init__(self, token_pixels: int, most_tokens: int) -> None:
        self._token_pixels = token_pixels
        self._most_tokens = most_tokens
        self._decoding = threading.Lock()
        self._known: dict[tuple[str, bytes], tuple[int, int, int]] = {}

    def read(self, data: bytes, caller: str = "") -> Image:
        """Clients resend every image, so a caller's files are remembered by their hashes."""
        key = caller, hashlib.sha256(data).digest()
        if (known := self._known.get(key)) is None:
            pixels = self._pixels(data)
            rows, columns = (side // self._token_pixels for side in pixels.shape[:2])
            digest = hashlib.sha256(f"{rows} {columns} ".encode() + pixels.tobytes()).digest()
            with self._decoding:
                known = self._known[key] = rows, columns, int.from_bytes(digest)
                if len(self._known) > _REMEMBERED:
                    del self._known[next(iter(self._known))]
        return Image(data, *known, partial(self._pixels, data))

    def _pixels(self, data: bytes) -> Bytes:
        import PIL.Image  # megabytes that text should not pay for

        with self._decoding:
            try:
                with closing(PIL.Image.open(io.BytesIO(data), formats=_FORMATS)) as stored:
                    _require_small(stored)
                    stored.load()
                    flat = _upright_on_white(stored)
                with closing(flat):
                    rows, columns = token_grid(
                        flat.height, flat.width, self._token_pixels, self._most_tokens
                    )
                    size = columns * self._token_pixels, rows * self._token_pixels
                    return np.asarray(flat.resize(size, PIL.Image.Resampling.BICUBIC))
            except RequestError:
                raise
            except PIL.UnidentifiedImageError:
                problem = "it is not a PNG, JPEG, WebP, GIF or BMP file"
            except PIL.Image.DecompressionBombError:
                problem = "it has too many pixels; scale it down"
            except Exception as error:  # each format's reader fails in its own ways
                problem = f"its file is damaged ({str(error)[:100]})"
            finally:
                release_freed_memory()
        raise RequestError(f"The image cannot be read: {problem}.")


def token_grid(height: int, width: int, token_pixels: int, most_tokens: int) -> tuple[int, int]:
    """Rows and columns, as Qwen's preprocessor rounds them, but never over `most_tokens`."""
    least_tokens, area = min(_LEAST_TOKENS, most_tokens), token_pixels**2
    rows, columns = round(height / token_pixels), round(width / token_pixels)
    if rows * columns > most_tokens:
        shrink = math.sqrt(height * width / (most_tokens * area))
        rows, columns = (math.floor(side / shrink / token_pixels) for side in (height, width))
    elif rows * columns < least_tokens:
        stretch = math.sqrt(least_tokens * area / (height * width))
        rows, columns = (math.ceil(side * stretch / token_pixels) for side in (height, width))
    rows = min(max(rows, 1), most_tokens)
    return rows, min(max(columns, 1), most_tokens // rows)


def _require_small(image: "PIL.Image.Image") -> None:
    """Two copies are held at once. A progressive JPEG first keeps its coefficients too, and WebP's
    decoder has copies of its own."""
    jpeg = max(8, 4 + 2 * len(image.getbands()))
    pixel_bytes = {"WEBP": 16, "JPEG": jpeg, "MPO": jpeg}.get(image.format or "", 8)
    most = DECODING_BYTES // pixel_bytes
    if image.width * image.height > most or max(image.size) > _LONGEST_SIDE:
        raise RequestError(
            f"The image has {image.width} x {image.height} pixels. Scale it down to "
            f"{most // 10**6} megapixels, and {_LONGEST_SIDE} a side."
        )


def _upright_on_white(image: "PIL.Image.Image") -> "PIL.Image.Image":
    import PIL.Image
    import PIL.ImageOps

    with suppress(Exception):  # cameras write odd EXIF data, which is no reason to refuse a photo
        PIL.ImageOps.exif_transpose(image, in_place=True)
    flat, step = PIL.Image.new("RGB", image.size, "white"), max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, step):
        strip = image.crop((0, top, image.width, min(top + step, image.height)))
        if strip.mode == "I;16":  # converting would clip it
            strip = PIL.Image.fromarray((np.asarray(strip) >> 8).astype(np.uint8))
        strip = strip.convert("RGBA")
        flat.paste(strip, (0, top), strip)
    return flat
