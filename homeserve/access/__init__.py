"""Access control: API keys, their rights and rules, and the checks of a request's host and origin."""

from homeserve.access.gate import Caller, Gate
from homeserve.access.keys import Key, KeyStore, Rights
from homeserve.access.rules import Rules

__all__ = ["Caller", "Gate", "Key", "KeyStore", "Rights", "Rules"]
