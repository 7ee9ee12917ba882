"""API keys and their rights. The file holds only hashes: a key is shown once and stored nowhere."""

import hashlib
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from homeserve.config.files import locked, write_atomically
from homeserve.config.image import access_advice
from homeserve.config.paths import make_private_dir
from homeserve.values.errors import ConfigError, HomeserveError, UsageError
from homeserve.values.jobs import RequestClass

SECRET_PREFIX = "hs-"
_NAME = re.compile(r"[^\W\d_][\w.-]{0,31}")


class UnreadableKeysError(ConfigError):
    """The keys file exists but cannot be opened, so its content may be fine."""


class Rights(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    default_class: RequestClass | None = None
    """The class of the key's requests. None lets each request's headers and shape decide."""
    highest_class: RequestClass | None = None
    """The most urgent request class that the key may use. None allows all."""
    weight: float = Field(1.0, gt=0)
    max_concurrent: int | None = Field(None, ge=1)
    admin: bool = False
    monitor: bool = False
    """The key may read the status and the metrics, but not cancel requests."""
    front_end: bool = False
    """The key's app serves several people, and may name the one who is asking."""
    truncate: bool = False
    """A chat that is too long loses its oldest turns, in any dialect, unless the request says otherwise."""


class Key(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    id: str
    """Never reused, so a new key under an old name inherits nobody's cache."""
    sha256: str
    rights: Rights
    created_at: float
    revoked_at: float | None = None

    @property
    def owner_id(self) -> str:
        return f"key:{self.id}"


class _KeyFile(BaseModel):
    version: Literal[1]
    keys: list[Key]


def digest(secret: str) -> str:
    """Hash a secret. Plain SHA-256 is enough: it is 192 random bits, not a password."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class KeyStore:
    """Reads and edits `keys.json`. Revoked keys stay in it, so revoking the last does not turn keys off."""

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "keys.json"

    def read(self) -> list[Key]:
        try:
            return _KeyFile.model_validate_json(self.path.read_bytes()).keys
        except FileNotFoundError:
            return []
        except OSError as error:
            raise UnreadableKeysError(self._cannot("read", error)) from None
        except ValidationError:
            raise ConfigError(
                f"{self.path} is damaged, or from a newer homeserve. Restore it from a backup, "
                "or delete it and add the keys again."
            ) from None

    def revision(self) -> tuple[int, ...]:
        """A value that changes whenever the file does, and is cheap enough to get on every request."""
        try:
            found = self.path.stat()
        except OSError as error:
            return (error.errno or 0,)
        return found.st_ino, found.st_ctime_ns, found.st_size

    def add(self, name: str, rights: Rights, secret: str | None = None) -> str:
        """Create a key and return its secret. A `secret` that the caller supplies must be unguessable."""
        check_name(name)
        secret = secret or SECRET_PREFIX + secrets.token_hex(24)
        with self._editing() as keys:
            if taken := find_active(keys, name):
                raise HomeserveError(
                    f"There is already a key named {taken.name}. Choose another name, "
                    f"or run `homeserve key revoke {taken.name}` first."
                )
            identity = secrets.token_hex(6)
            keys.append(
                Key(name=name, id=identity, sha256=digest(secret), rights=rights, created_at=time.time())
            )
        return secret

    def revoke(self, name: str) -> Key:
        with self._editing() as keys:
            key = find_active(keys, name)
            if key is None:
                names = ", ".join(other.name for other in keys if other.revoked_at is None)
                shown = "by that name" if name.startswith(SECRET_PREFIX) else f"named {name!r}"
                known = f"The active keys are {names}." if names else "There are no active keys."
                raise HomeserveError(f"There is no active key {shown}. {known}")
            keys[keys.index(key)] = key.model_copy(update={"revoked_at": time.time()})
        return key

    @contextmanager
    def _editing(self) -> Iterator[list[Key]]:
        """Yield the keys to change and then save them, all under a lock."""
        try:
            with locked(make_private_dir(self.path.parent)):
                keys = self.read()
                yield keys
                write_atomically(self.path, _KeyFile(version=1, keys=keys).model_dump_json(indent=2).encode())
        except OSError as error:
            raise HomeserveError(self._cannot("write", error)) from None

    def _cannot(self, verb: str, error: OSError) -> str:
        advice = access_advice() if isinstance(error, PermissionError) else "Check the disk."
        return f"Cannot {verb} {self.path}: {error.strerror}. {advice}"


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} cannot name a key. Start with a letter, and use at most 32 letters, digits, "
            "dots, dashes and underscores, as in `kitchen` or `open-webui`."
        )


def find_active(keys: list[Key], name: str) -> Key | None:
    return next((k for k in keys if k.revoked_at is None and k.name.casefold() == name.casefold()), None)
