"""The defaults and advice that differ inside homeserve's own container image."""

import os

IMAGE_ENGINES = ("cpu", "cuda", "vulkan")
_OWN_FILES = "Run this as the container's own user, who must own everything in the volume."


def image_engine() -> str | None:
    """The engine that our image was built with. None outside it, even in some other container."""
    return os.environ.get("HOMESERVE_IMAGE") or None


def in_image() -> bool:
    return image_engine() is not None


def image_defaults() -> dict[str, object]:
    """The image's default settings. They are not variables, since those would override the config file."""
    if not in_image():
        return {}
    return {
        "listen": {"host": "0.0.0.0"},  # a published port cannot reach the container's loopback
        "supervision": {"drain_s": 5},  # Docker and Podman kill after 10 s
        # sysfs lists the host's cards, even those that the container was not given.
        **({"device": "cpu"} if image_engine() == "cpu" else {}),
    }


def access_advice(on_a_box: str = "Use sudo, or join the group that owns it and log in again.") -> str:
    """Advice for a permission error, which differs in the image, since that has no sudo or login."""
    return _OWN_FILES if in_image() else on_a_box


def rebuild_advice(engine: str) -> str:
    return (
        f"Build the image with `--build-arg ENGINE={engine}`, or with `ENGINE={engine}` in compose's `.env`."
    )
