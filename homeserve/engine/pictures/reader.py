"""Decode a picture with Pillow. It has a process of its own, since the file is a stranger's."""

import io
import math
import warnings

from PIL import Image, ImageOps, UnidentifiedImageError

from homeserve.engine.channel import answer_questions
from homeserve.engine.picture_protocol import Pixels, ReadPicture
from homeserve.values.errors import RequestError

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP")  # some of Pillow's others start programs
_MOST_PIXELS = 65_000_000
_KEPT_PIXELS = 2048 * 1536
_MOST_ASPECT = 50


def read_picture(file: bytes) -> Image.Image:
    """The first frame, with anything transparent on white. Raises RequestError."""
    try:
        with Image.open(io.BytesIO(file), formats=_FORMATS) as opened:
            width, height = opened.size
            if width * height > _MOST_PIXELS or max(opened.size) > _MOST_ASPECT * min(opened.size):
                raise _refusal(
                    f"A picture of {width:,} × {height:,} pixels is too large. Send at most "
                    f"{_MOST_PIXELS // 10**6} megapixels, and at most {_MOST_ASPECT} times as long as wide."
                )
            scale = min(math.sqrt(_KEPT_PIXELS / (width * height)), 1)
            size = round(width * scale), round(height * scale)
            opened.draft(None, size)
            picture = _in_colour(opened)
            picture.thumbnail(size)
            picture = ImageOps.exif_transpose(picture)
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise _refusal(
            "A picture is damaged, or is not a JPEG, PNG, WebP, GIF, AVIF or BMP. Save it as one of those; "
            "an iPhone's HEIC photos need that too."
        ) from None
    except Exception:  # Pillow's decoders raise all kinds
        raise _refusal("A picture is damaged or cut short. Save it again, or send another.") from None
    if picture.mode == "RGBA":
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    return picture.convert("RGB")


def _in_colour(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # 16 bits, which converting would clip to white
        picture = picture.point(lambda value: value / 256)
    mode = "RGBA" if picture.has_transparency_data else "RGB"
    return picture if picture.mode == mode else picture.convert(mode)


def _refusal(message: str) -> RequestError:
    return RequestError(message, code="bad_picture", param="messages")


class Reader:
    greeting: object = True

    def __init__(self, _: object) -> None:
        Image.MAX_IMAGE_PIXELS = None  # ours has a better message
        warnings.simplefilter("ignore")  # they may quote the file

    def answer(self, question: ReadPicture) -> Pixels:
        picture = read_picture(question.file)
        return Pixels(picture.size, b"" if question.size_only else picture.tobytes())


if __name__ == "__main__":
    answer_questions(Reader)
