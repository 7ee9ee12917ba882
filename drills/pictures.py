"""SmolVLM-256M-Instruct answers about drawings, through the `ollama` client: python -m drills.pictures"""

import tempfile
import time
from pathlib import Path
from typing import Any

import ollama
from PIL import ExifTags, Image, ImageDraw
from pillow_heif import register_heif_opener

from drills.apps import expect
from tests.support.daemon import running_daemon
from tests.support.projectors import saved
from tests.support.smolvlm import build_smolvlm

SIZE = (512, 384)


def circle(colour: str) -> bytes:
    picture = Image.new("RGBA", SIZE)
    ImageDraw.Draw(picture).circle((256, 192), 140, colour)
    return bytes(saved(picture))


def sign_held_upside_down(word: str) -> bytes:
    """As a phone saves it: the pixels as the sensor had them, and a note of which way is up."""
    picture, exif = Image.new("RGB", SIZE, "white"), Image.Exif()
    ImageDraw.Draw(picture).text((256, 192), word, "black", font_size=90, anchor="mm")
    exif[ExifTags.Base.Orientation] = 3
    return bytes(saved(picture.rotate(180), "JPEG", exif=exif))


def sign(word: str, ink: str, form: str) -> bytes:
    """A word on a transparent ground."""
    picture = Image.new("RGBA", SIZE)
    ImageDraw.Draw(picture).text((256, 192), word, ink, font_size=90, anchor="mm")
    return bytes(saved(picture, form))


def ask(client: ollama.Client, chat: list[Any], question: str, *pictures: bytes) -> str:
    chat.append({"role": "user", "content": question, "images": pictures})
    began_s = time.monotonic()
    reply = client.chat("any", chat, options={"temperature": 0, "num_predict": 24})
    chat.append(reply.message)
    print(f"{question} {reply.message.content!r} ({time.monotonic() - began_s:.1f} s)")
    return (reply.message.content or "").lower()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, running_daemon(build_smolvlm(), Path(folder)) as daemon:
        client = ollama.Client(daemon.url)
        expect("vision" in (client.show("any").capabilities or ()), "the projector beside the model is found")
        for colour in ("red", "blue"):
            chat: list[Any] = []
            expect(
                colour in ask(client, chat, "What colour is the shape?", circle(colour)), f"it sees {colour}"
            )
        expect("circle" in ask(client, chat, "What shape is it?"), "a later turn still sees the picture")
        said = ask(client, [], "What is written here?", sign_held_upside_down("GARDEN"))
        expect("garden" in said, "a photo is turned upright, and read")
        register_heif_opener()
        for ink, form in (("white", "PNG"), ("black", "HEIF")):
            said = ask(client, [], "What word is written?", sign("MILK", ink, form))
            expect("milk" in said, f"{ink} ink on a transparent {form} is read")


if __name__ == "__main__":
    main()
