"""The ways models write tool calls. To add one, subclass `ToolSyntax` and list it here."""

from homeserve.chat.syntaxes.arg_key import ArgKey, Hunyuan
from homeserve.chat.syntaxes.base import ToolSyntax
from homeserve.chat.syntaxes.deepseek import DeepSeek, DeepSeekR1, Dsml
from homeserve.chat.syntaxes.gemma import Gemma
from homeserve.chat.syntaxes.harmony import Harmony
from homeserve.chat.syntaxes.hermes import Generic, Hermes
from homeserve.chat.syntaxes.kimi import Kimi
from homeserve.chat.syntaxes.lfm import Lfm
from homeserve.chat.syntaxes.llama import Llama
from homeserve.chat.syntaxes.mistral import Mistral, MistralList, MistralWithIds
from homeserve.chat.syntaxes.qwen_tags import QwenTags

SYNTAXES: tuple[ToolSyntax, ...] = (
    Harmony(),
    Gemma(),
    QwenTags(),
    ArgKey(),
    Hunyuan(),
    Hermes(),
    MistralWithIds(),
    Mistral(),
    MistralList(),
    DeepSeekR1(),
    DeepSeek(),
    Dsml("deepseek-v3.2", "function_calls"),
    Dsml("deepseek-v4", "tool_calls"),
    Kimi(),
    Lfm(),
    Llama(),
)
"""A template is given the first of these that can parse the calls it renders."""

GENERIC = Generic()
