"""The embedding and rerank routes, grouped by whether their errors take OpenAI's or Ollama's shape."""

from homeserve.api.embeddings import replies, requests
from homeserve.api.embeddings.handler import Embedding
from homeserve.api.ollama import replies as ollama_replies
from homeserve.api.openai import replies as openai_replies
from homeserve.api.routing import Dialect, Route

_EMBED = Embedding("embedding", requests.openai, replies.openai)
_RERANK = Embedding("reranking", requests.rerank, replies.rerank)
_RERANK_PATHS = ("/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking", "/reranking")

OPENAI_EMBEDDINGS = Dialect(
    prefixes=(),
    routes=(
        *(Route("POST", path, "user", _EMBED) for path in ("/v1/embeddings", "/embeddings")),
        *(Route("POST", path, "user", _RERANK) for path in _RERANK_PATHS),
    ),
    error_body=openai_replies.error_body,
)
OLLAMA_EMBEDDINGS = Dialect(
    prefixes=(),
    routes=(
        Route("POST", "/api/embed", "user", Embedding("embedding", requests.ollama, replies.ollama)),
        Route(
            "POST",
            "/api/embeddings",
            "user",
            Embedding("embedding", requests.ollama_prompt, replies.ollama_prompt),
        ),
    ),
    error_body=ollama_replies.error_body,
)
