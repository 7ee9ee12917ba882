"""Access control: API keys, their rights, and the checks of a request's host and origin."""

from homeserve.access.gate import Caller, Gate
from homeserve.access.keys import Key, KeyStore, Rights

__all__ = ["Caller", "Gate", "Key", "KeyStore", "Rights"]
