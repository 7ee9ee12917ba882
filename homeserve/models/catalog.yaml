# The chat models that `homeserve setup` offers to download, smallest first. All of them can call tools.
#
# `file_bytes` and `cache` only mark what fits before anything is fetched: once a model is picked, its real header
# is read. `cache` counts the layers whose cache grows with the conversation, which in a hybrid or sliding-window
# model are only some of them. `architecture`, without punctuation, finds a stand-in for a file that only Ollama loads.
version: 1
models:
  - name: Qwen3.5 2B
    reference: hf:unsloth/Qwen3.5-2B-GGUF/Qwen3.5-2B-Q4_K_M.gguf
    about: Quick even without a GPU. Good for tagging and simple commands.
    file_bytes: 1.28GB
    cache: {layers: 6, kv_heads: 2, head_size: 256, fixed_bytes: 80MiB}
    architecture: qwen35
    projector: {reference: "hf:unsloth/Qwen3.5-2B-GGUF/mmproj-F16.gguf", file_bytes: 668MB}
  - name: Qwen3.5 4B
    reference: hf:unsloth/Qwen3.5-4B-GGUF/Qwen3.5-4B-Q4_K_M.gguf
    about: A small all-rounder, for a modest card or a fast CPU.
    file_bytes: 2.74GB
    cache: {layers: 8, kv_heads: 4, head_size: 256, fixed_bytes: 200MiB}
    architecture: qwen35
    projector: {reference: "hf:unsloth/Qwen3.5-4B-GGUF/mmproj-F16.gguf", file_bytes: 672MB}
  - name: Qwen3.5 9B
    reference: hf:unsloth/Qwen3.5-9B-GGUF/Qwen3.5-9B-Q4_K_M.gguf
    about: An all-rounder whose long conversations take little memory.
    file_bytes: 5.68GB
    cache: {layers: 8, kv_heads: 4, head_size: 256, fixed_bytes: 200MiB}
    architecture: qwen35
    projector: {reference: "hf:unsloth/Qwen3.5-9B-GGUF/mmproj-F16.gguf", file_bytes: 918MB}
  - name: Gemma 4 12B
    reference: hf:bartowski/gemma-4-12B-it-GGUF/gemma-4-12B-it-Q4_K_M.gguf
    about: Google's all-rounder. Each slot costs it more memory than the others.
    file_bytes: 7.66GB
    cache: {layers: 8, kv_heads: 1, head_size: 512, fixed_bytes: 1440MiB}
    architecture: gemma4
    projector: {reference: "hf:bartowski/gemma-4-12B-it-GGUF/mmproj-gemma-4-12B-it-f16.gguf", file_bytes: 122MB}
  - name: gpt-oss 20B
    reference: hf:lmstudio-community/gpt-oss-20b-GGUF/gpt-oss-20b-MXFP4.gguf
    about: Quick for its size, and always thinks before it answers.
    file_bytes: 12.1GB
    cache: {layers: 12, kv_heads: 8, head_size: 64}
    architecture: gptoss
  - name: Qwen3.5 27B
    reference: hf:unsloth/Qwen3.5-27B-GGUF/Qwen3.5-27B-Q4_K_M.gguf
    about: Large and thorough, and the slowest here. For a 24 GiB card.
    file_bytes: 16.74GB
    cache: {layers: 16, kv_heads: 4, head_size: 256, fixed_bytes: 600MiB}
    architecture: qwen35
    projector: {reference: "hf:unsloth/Qwen3.5-27B-GGUF/mmproj-F16.gguf", file_bytes: 928MB}
  - name: Qwen3 30B-A3B
    reference: hf:unsloth/Qwen3-30B-A3B-Instruct-2507-GGUF/Qwen3-30B-A3B-Instruct-2507-Q4_K_M.gguf
    about: Large but quick, and stays usable with some of its experts in RAM.
    file_bytes: 18.56GB
    cache: {layers: 48, kv_heads: 4, head_size: 128}
    architecture: qwen3moe

# Models for searching documents, smallest first. Their aliases are the names that Ollama and apps know them by.
search:
  - name: all-minilm
    aliases: [all-MiniLM-L6-v2, sentence-transformers/all-MiniLM-L6-v2, "all-minilm:22m", "all-minilm:l6-v2"]
    kind: embedding
    reference: all-minilm
    about: Tiny and quick, for short passages of English. Open WebUI's own default.
    file_bytes: 46MB
  - name: nomic-embed-text
    aliases: ["nomic-embed-text:v1.5"]
    kind: embedding
    reference: hf:nomic-ai/nomic-embed-text-v1.5-GGUF/nomic-embed-text-v1.5.f16.gguf
    about: For longer passages of English.
    file_bytes: 274MB
  - name: embeddinggemma
    aliases: ["embeddinggemma:300m"]
    kind: embedding
    reference: hf:ggml-org/embeddinggemma-300M-GGUF/embeddinggemma-300M-Q8_0.gguf
    about: Small, and knows many languages.
    file_bytes: 334MB
  - name: bge-reranker-v2-m3
    kind: reranking
    reference: hf:gpustack/bge-reranker-v2-m3-GGUF/bge-reranker-v2-m3-Q8_0.gguf
    about: Puts a search's results in a better order, in many languages.
    file_bytes: 636MB
  - name: "qwen3-embedding:0.6b"
    kind: embedding
    reference: hf:Qwen/Qwen3-Embedding-0.6B-GGUF/Qwen3-Embedding-0.6B-Q8_0.gguf
    about: For long passages, code and many languages. Slow without a GPU.
    file_bytes: 639MB
