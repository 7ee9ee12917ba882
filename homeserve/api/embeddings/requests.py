"""Parse embedding and rerank bodies. No task prefix is added: apps that need one send their own."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from homeserve.api.body import Body, validate
from homeserve.api.ignored import for_header
from homeserve.api.ollama.keep_alive import KeepAliveFields
from homeserve.kinds.embedding.protocol import Input
from homeserve.values.errors import RequestError

_LONGEST_QUERY_CHARACTERS = 100_000  # it is read again beside every document


@dataclass(frozen=True, slots=True)
class EmbeddingRequest:
    model: str
    inputs: list[Input]
    truncate: bool | None
    """Whether an input that is too long may be cut. None allows that only at the model's own length."""
    unload: bool
    ignored: tuple[str, ...]
    base64: bool = False
    top_n: int | None = None
    return_documents: bool = False


def _texts(given: object) -> object:
    first = given[0] if isinstance(given, list) and given else None
    if type(first) is int or (isinstance(first, list) and first and type(first[0]) is int):
        raise RequestError(
            "`input` holds token ids. They come from another model's vocabulary, and would give meaningless "
            "vectors. Send the text; in LangChain, set `check_embedding_ctx_length=False`.",
            code="not_offered",
            param="input",
        )
    return [given] if isinstance(given, str) else given


def _as_document(document: object) -> object:
    return {"text": document} if isinstance(document, str) else document


Texts = Annotated[list[str], Field(fail_fast=True), BeforeValidator(_texts)]


class _Document(Body):
    text: str


class _Fields(KeepAliveFields):
    model: str = Field("", max_length=512)
    truncate: bool | None = Field(None, validation_alias=AliasChoices("truncate", "truncation"))

    def request(self, inputs: list[Input], **more: Any) -> EmbeddingRequest:
        ignored = for_header([*self.ignored_keep_alive, *self.unread()])
        return EmbeddingRequest(self.model, inputs, self.truncate, self.unloads, ignored, **more)

    def check_not_misplaced(self, wrong: str, right: str, other_route: str) -> None:
        """Refuse text in the other Ollama route's field, which would get an empty answer."""
        if wrong in map(str.lower, self.unread()):
            message = f"This route reads `{right}`, not `{wrong}`. Rename the field, or use {other_route}."
            raise RequestError(message, param=right)


class _EmbedFields(_Fields):
    input: Texts = Field(default_factory=list)
    dimensions: int = Field(0, ge=0, le=2**20)
    """How many dimensions to keep. 0 keeps all."""

    def inputs(self) -> list[Input]:
        return [Input(text, dimensions=self.dimensions or None) for text in self.input]


class _OpenAiFields(_EmbedFields):
    input: Texts = Field(min_length=1)
    encoding_format: Literal["float", "base64", ""] = "float"


class _PromptFields(_Fields):
    prompt: str = ""


class _RerankFields(_Fields):
    query: str = Field(max_length=_LONGEST_QUERY_CHARACTERS)
    documents: list[Annotated[_Document, BeforeValidator(_as_document)]] = Field(fail_fast=True)
    top_n: int = Field(0, ge=0, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool = False


def openai(fields: object) -> EmbeddingRequest:
    body = validate(_OpenAiFields, fields)
    return body.request(body.inputs(), base64=body.encoding_format == "base64")


def ollama(fields: object) -> EmbeddingRequest:
    """Parse `/api/embed`. With no input or one empty string, the request only loads the model."""
    body = validate(_EmbedFields, fields)
    inputs = [] if isinstance(fields, dict) and fields.get("input") == "" else body.inputs()
    if not inputs:
        body.check_not_misplaced("prompt", "input", "/api/embeddings")
    return body.request(inputs)


def ollama_prompt(fields: object) -> EmbeddingRequest:
    """Parse Ollama's older `/api/embeddings`, whose vectors are not normalized."""
    body = validate(_PromptFields, fields)
    if not body.prompt:
        body.check_not_misplaced("input", "prompt", "/api/embed")
    return body.request([Input(body.prompt, unit_length=False)] if body.prompt else [])


def rerank(fields: object) -> EmbeddingRequest:
    body = validate(_RerankFields, fields)
    inputs = [Input(document.text, body.query) for document in body.documents]
    return body.request(inputs, top_n=body.top_n or None, return_documents=body.return_documents)
