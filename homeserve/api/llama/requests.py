"""Parse the bodies of llama-server's `/completion` and `/infill` into `ApiRequest`s."""

from dataclasses import replace
from functools import partial

from pydantic import Field

from homeserve.api.body import Body, validate
from homeserve.api.dialect import ApiRequest
from homeserve.api.fields import bodies
from homeserve.api.llama.replies import ContentFormatter
from homeserve.api.routing import not_offered
from homeserve.chat.requests import InfillRequest, SourceFile, TextRequest


class CommonFields(bodies.TextFields):
    t_max_predict_ms: float = -1
    response_fields: tuple[str, ...] = Field((), max_length=64, fail_fast=True)

    def api_request(self, request: TextRequest) -> ApiRequest:
        asked = self.neutral(request, partial(ContentFormatter, wanted=self.response_fields))
        if asked.sampling["logprobs"] is not None:
            raise not_offered("`n_probs` on this route", "Use /v1/completions.", param="n_probs")
        return replace(asked, line_deadline_s=max(self.t_max_predict_ms, 0) / 1000)


class CompletionFields(CommonFields):
    prompt: bodies.RawPrompt


class ExtraFields(Body):
    filename: str = ""
    text: str


class InfillFields(CommonFields):
    input_prefix: str
    input_suffix: str
    prompt: str = ""
    """The text on the cursor's line, which follows `input_prefix`."""
    input_extra: list[ExtraFields] = Field([], max_length=1024)
    n_indent: int = Field(0, ge=0)


def completion(fields: object) -> ApiRequest:
    body = validate(CompletionFields, fields)
    return body.api_request(body.raw_request(body.prompt))


def infill(fields: object) -> ApiRequest:
    body = validate(InfillFields, fields)
    if body.reply_format.schema is not None:
        raise not_offered("A `json_schema` on this route", "Use /v1/completions.", param="json_schema")
    request = InfillRequest(
        prefix=body.input_prefix + body.prompt,
        suffix=body.input_suffix,
        files=tuple(SourceFile(extra.filename, extra.text) for extra in body.input_extra),
        stop=body.stop,
        reply_tokens=body.reply_tokens(),
        least_indent=body.n_indent,
    )
    return body.api_request(request)
