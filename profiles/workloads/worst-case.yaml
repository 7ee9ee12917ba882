# Limits count as proven only when this has run on them.
version: 1
description: Every slot in use at the same time, and the pool full
seed: 1
arrivals: waves
requests:
  - name: full
    class: document
    fill_context: true
    prompt_tokens: 1          # the least; it grows to fill its share of the pool
    reply_tokens: 32          # the least; it grows until all replies overlap
