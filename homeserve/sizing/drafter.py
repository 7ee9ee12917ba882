"""Tell from its header what kind of drafter a file is, and whether it suits the model."""

from dataclasses import dataclass, replace

from homeserve.models.header import Header
from homeserve.models.locate import ModelInfo
from homeserve.sizing.architectures import count
from homeserve.sizing.cache import CacheLayout, CacheTensor
from homeserve.sizing.shape import Shape, read_shape
from homeserve.values.engine import EAGLE_TAPS, DraftKind
from homeserve.values.errors import ConfigError

_HEAD_KINDS: dict[str, DraftKind] = {"gemma4-assistant": "gemma4", "eagle3": "eagle3"}
_UNSUPPORTED = "dflash"
_TAPPED_AFTER_LAST_LAYER = ("gpt-oss", "gemma4", "qwen35", "qwen35moe")
_TAPPED = (*_TAPPED_AFTER_LAST_LAYER, "llama", "qwen3", "qwen3moe", "qwen3vl")
"""The architectures whose hidden states llama.cpp can pass to EAGLE-3. It aborts on most others."""
_VOCABULARY_PADDING = 0.02  # the share by which the vocabularies of one family may differ


@dataclass(frozen=True, slots=True)
class Drafter:
    """A separate file that drafts for a model, which `speculation.draft_model` or the catalog names."""

    kind: DraftKind
    shape: Shape
    path: str


def read_drafter(file: ModelInfo, model: Shape) -> Drafter:
    """Describe a drafter, or raise ConfigError if it does not suit. A model with no file is not checked."""
    kind, shape = _HEAD_KINDS.get(file.header.architecture, "model"), read_shape(file.name, file.header)
    if model.architecture and (problem := _mismatch(kind, file.header, shape, model)):
        raise ConfigError(
            f"{file.name} cannot draft for {model.name}: {problem}. Set `speculation.draft_model` to a "
            "drafter that was made for this model, or to a smaller model of its family."
        )
    if kind == "gemma4":  # its layers attend to the model's cache, and so need masks of that size
        layers = ((CacheTensor("full", 0), CacheTensor("window", 0)),) * len(shape.weights.layer_bytes)
        shape = replace(shape, cache=CacheLayout(layers, model.cache.window_tokens))
    if kind == "eagle3":
        # It makes logits for the tokens that it can draft, and then spreads them over the whole vocabulary.
        logits = shape.vocabulary_size + sum(
            each.shape[0] for each in file.header.tensors if each.name == "d2t"
        )
        weights = replace(shape.weights, tied_bytes=0)  # with no output head of its own it uses the model's
        shape = replace(shape, vocabulary_size=logits, weights=weights)
    return Drafter(kind, shape, str(file.path or file.name))


def _mismatch(kind: DraftKind, header: Header, own: Shape, model: Shape) -> str | None:
    """Say why this drafter does not suit the model, or return None."""
    if header.architecture == _UNSUPPORTED:
        return "it is a DFlash or DSpark drafter, which homeserve cannot run"
    if own.head and not any(own.weights.layer_bytes):
        return "it is a Qwen head on its own, and homeserve runs only one that is inside the model's file"
    allowed = _VOCABULARY_PADDING * model.vocabulary_size if kind == "model" else 0
    if abs(own.vocabulary_size - model.vocabulary_size) > allowed:
        return f"its vocabulary has {own.vocabulary_size:,} tokens, and the model's {model.vocabulary_size:,}"
    if kind == "model":
        return None
    if model.architecture not in (_TAPPED if kind == "eagle3" else ("gemma4",)):
        return f"llama.cpp cannot join its architecture, {header.architecture}, to {model.architecture}"
    width = count(header, "target_hidden_size" if kind == "eagle3" else "embedding_length_out")
    if width != model.width:
        return f"it reads hidden rows of {width:,} values, and the model's have {model.width:,}"
    return _eagle_mismatch(header, model) if kind == "eagle3" else _gemma_mismatch(header, model)


def _eagle_mismatch(header: Header, model: Shape) -> str | None:
    layers = header.get("target_layers")
    tapped = range(model.layers + (model.architecture in _TAPPED_AFTER_LAST_LAYER))
    if isinstance(layers, list) and len(layers) == EAGLE_TAPS and all(layer in tapped for layer in layers):
        return None
    return f"it reads layers {str(layers)[:40]}, and needs three of the model's {model.layers}"


def _gemma_mismatch(header: Header, model: Shape) -> str | None:
    if {
        count(header, "attention.key_length"),
        count(header, "attention.key_length_swa"),
    } == model.cache.head_sizes:
        return None
    return "its attention heads are of another size than those whose cache it would read"
