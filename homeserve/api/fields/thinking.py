"""The fields that turn reasoning on or off, and set its effort and its token budget."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field, PlainValidator

from homeserve.api.body import Body, validate
from homeserve.api.fields.sampling import SamplingFields
from homeserve.chat.requests import EFFORTS

_BUDGET_NAMES = (
    "reasoning_budget_tokens",
    "thinking_budget_tokens",
    "thinking_token_budget",
    "thinking_budget",
    "reasoning_budget",
    "max_thinking_tokens",
)
BUDGET_PATHS = tuple(place + name for place in ("", "nvext.", "custom_params.") for name in _BUDGET_NAMES)
_WORDS = {
    **dict.fromkeys(("", "auto", "default")),
    **dict.fromkeys(("false", "0", "no", "off", "none", "minimal", "disabled"), False),
    **dict.fromkeys(("true", "1", "yes", "on", "enabled", "adaptive", "between_tools"), True),
    **{effort: effort for effort in EFFORTS},
}


def _switch(value: object) -> bool | str | None:
    if (word := str(value).strip().lower()) not in _WORDS:
        raise ValueError(f"should be true, false, none, minimal or one of {', '.join(EFFORTS)}")
    return _WORDS[word]


Switch = Annotated[bool | str | None, PlainValidator(_switch)]
"""A thinking switch: False, True, an effort such as "high", or None if it is not set."""


class _ThinkingOption(Body):
    enabled: Switch = Field(None, validation_alias=AliasChoices("enabled", "type"))
    effort: Switch = None
    budget_tokens: int = Field(
        -1, validation_alias=AliasChoices("budget_tokens", "max_tokens", "token_budget")
    )
    summary: Any = None


def _as_option(wish: object) -> object:
    """Read a bare switch, or a bare number as a budget. 0 and 1 are switches."""
    if type(wish) is int and wish not in (0, 1):
        return {"enabled": True, "budget_tokens": wish}
    return wish if isinstance(wish, dict) else {"enabled": wish}


ThinkingOption = Annotated[_ThinkingOption, BeforeValidator(_as_option)]


class _Budget(Body):
    tokens: int = Field(-1, validation_alias=AliasChoices(*_BUDGET_NAMES))


class _Budgets(_Budget):
    """Every field in which clients send a thinking budget. A negative one sets no limit."""

    thinking: ThinkingOption = Field(default_factory=_ThinkingOption)  # Anthropic, Cohere
    reasoning: ThinkingOption = Field(default_factory=_ThinkingOption)  # OpenRouter
    chat_template_kwargs: _Budget = Field(default_factory=_Budget)
    nvext: _Budget = Field(default_factory=_Budget)  # NVIDIA's NIM
    custom_params: _Budget = Field(default_factory=_Budget)  # SGLang


def read_budget(fields: Mapping[str, object], *more_budgets: int) -> int | None:
    """The smallest budget for thinking that these fields give, if any. Raises RequestError."""
    found = validate(_Budgets, fields)
    budgets = [
        place.tokens for place in (found, found.chat_template_kwargs, found.nvext, found.custom_params)
    ]
    budgets += found.thinking.budget_tokens, found.reasoning.budget_tokens, *more_budgets
    return min((tokens for tokens in budgets if tokens >= 0), default=None)


class ThinkingFields(SamplingFields):
    think: ThinkingOption = Field(
        default_factory=_ThinkingOption, validation_alias=AliasChoices("think", "enable_thinking")
    )
    thinking: ThinkingOption = Field(default_factory=_ThinkingOption)
    reasoning: ThinkingOption = Field(default_factory=_ThinkingOption)
    reasoning_effort: Switch = None
    reasoning_budget_message: str = Field("", max_length=2000)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @cached_property
    def thinking_tokens(self) -> int | None:
        fields = self.others | {"chat_template_kwargs": self.chat_template_kwargs}
        return read_budget(
            fields, *(each.budget_tokens for each in (self.think, self.thinking, self.reasoning))
        )

    def thinking_and_effort(self) -> tuple[bool | None, str | None]:
        """Return whether to think, and the effort. Each comes from the first field that sets it."""
        in_template = (self.chat_template_kwargs.get(name) for name in ("enable_thinking", "thinking"))
        switches = (
            self.think.enabled,
            *(switch for switch in in_template if isinstance(switch, bool)),
            False if self.thinking_tokens == 0 else None,
            self.thinking.enabled,
            self.reasoning.enabled,
            self.reasoning_effort,
            *(option.effort for option in (self.reasoning, self.thinking, self.think)),
            True if self.thinking_tokens else None,
        )
        thinks = next((bool(switch) for switch in switches if switch is not None), None)
        return thinks, next((switch for switch in switches if isinstance(switch, str)), None)

    def template_variables(self) -> dict[str, Any]:
        return {name: value for name, value in self.chat_template_kwargs.items() if name != "enable_thinking"}
