"""Parse embedding and rerank bodies. No task prefix is added: apps that need one send their own."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from homeserve.api.body import Body, validate
from homeserve.kinds.embedding.protocol import Input
from homeserve.values.errors import RequestError

_LONGEST_QUERY_CHARACTERS = 100_000  # it is read again beside every document


@dataclass(frozen=True, slots=True)
class EmbeddingRequest:
    model: str
    inputs: list[Input]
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


def _text_of(document: object) -> object:
    return document.get("text", document) if isinstance(document, dict) else document


Texts = Annotated[list[str], Field(fail_fast=True), BeforeValidator(_texts)]
Documents = Annotated[list[Annotated[str, BeforeValidator(_text_of)]], Field(fail_fast=True)]


class _Fields(Body):
    model: str = Field("", max_length=512)
    truncate: bool = True


class _EmbedFields(_Fields):
    input: Texts = Field(default_factory=list)
    dimensions: int = Field(0, ge=0, le=2**20)
    """How many dimensions to keep. 0, or more than the model has, keeps all."""

    def inputs(self) -> list[Input]:
        return [Input(text, "", self.truncate, self.dimensions or None) for text in self.input]


class _OpenAiFields(_EmbedFields):
    input: Texts = Field(min_length=1)
    encoding_format: Literal["float", "base64", ""] = "float"


class _PromptFields(_Fields):
    prompt: str = ""


class _RerankFields(_Fields):
    query: str = Field(max_length=_LONGEST_QUERY_CHARACTERS)
    documents: Documents
    top_n: int = Field(0, ge=0)
    return_documents: bool = False


def openai(fields: object) -> EmbeddingRequest:
    body = validate(_OpenAiFields, fields)
    return EmbeddingRequest(body.model, body.inputs(), base64=body.encoding_format == "base64")


def ollama(fields: object) -> EmbeddingRequest:
    """Parse `/api/embed`. With no input or one empty string, the request only loads the model."""
    body = validate(_EmbedFields, fields)
    empty = isinstance(fields, dict) and fields.get("input") == ""
    return EmbeddingRequest(body.model, [] if empty else body.inputs())


def ollama_prompt(fields: object) -> EmbeddingRequest:
    """Parse Ollama's older `/api/embeddings`, whose vectors are not normalized."""
    body = validate(_PromptFields, fields)
    return EmbeddingRequest(body.model, [Input(body.prompt, unit_length=False)] if body.prompt else [])


def rerank(fields: object) -> EmbeddingRequest:
    body = validate(_RerankFields, fields)
    inputs = [Input(document, body.query, body.truncate) for document in body.documents]
    return EmbeddingRequest(
        body.model, inputs, top_n=body.top_n or None, return_documents=body.return_documents
    )
