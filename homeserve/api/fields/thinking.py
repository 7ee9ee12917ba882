"""Whether the model thinks first, and how hard."""

from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field, PlainValidator

from homeserve.api.body import Body

_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_WORDS = {
    **dict.fromkeys(("", "auto", "default")),
    **dict.fromkeys(("false", "0", "no", "off", "none", "minimal", "disabled"), False),
    **dict.fromkeys(("true", "1", "yes", "on", "enabled", "adaptive", "between_tools"), True),
    **{effort: effort for effort in _EFFORTS},
}


def _switch(value: object) -> bool | str | None:
    if (word := str(value).strip().lower()) not in _WORDS:
        raise ValueError(f"should be true, false, none, minimal or one of {', '.join(_EFFORTS)}")
    return _WORDS[word]


Switch = Annotated[bool | str | None, PlainValidator(_switch)]
"""Off, on, on with an effort, or no wish."""


class _Wish(Body):
    enabled: Switch = Field(None, validation_alias=AliasChoices("enabled", "type"))
    effort: Switch = None
    budget_tokens: int = Field(-1, validation_alias=AliasChoices("budget_tokens", "max_tokens"))
    summary: Any = None


Wish = Annotated[_Wish, BeforeValidator(lambda wish: wish if isinstance(wish, dict) else {"enabled": wish})]


class ThinkingFields(Body):
    think: Switch = Field(None, validation_alias=AliasChoices("think", "enable_thinking"))
    thinking: Wish = Field(default_factory=_Wish)
    reasoning: Wish = Field(default_factory=_Wish)
    reasoning_effort: Switch = None
    thinking_budget: int = Field(
        -1,
        validation_alias=AliasChoices(
            "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget", "thinking_budget"
        ),
    )
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @property
    def budgets(self) -> tuple[int, ...]:
        return self.thinking_budget, self.thinking.budget_tokens, self.reasoning.budget_tokens

    def wishes(self) -> tuple[bool | None, str | None]:
        """Whether to think, and the effort. The first field that says either decides it."""
        in_template = (self.chat_template_kwargs.get(name) for name in ("enable_thinking", "thinking"))
        switches = (
            self.think,
            *(switch for switch in in_template if isinstance(switch, bool)),
            False if 0 in self.budgets else None,
            self.thinking.enabled,
            self.reasoning.enabled,
            self.reasoning_effort,
            self.reasoning.effort,
        )
        thinks = next((bool(switch) for switch in switches if switch is not None), None)
        return thinks, next((switch for switch in switches if isinstance(switch, str)), None)

    def template_variables(self) -> dict[str, Any]:
        return {name: value for name, value in self.chat_template_kwargs.items() if name != "enable_thinking"}
