version: 1
name: evening
description: A speaker, spoken to twice
seed: 7
arrivals: scripted
rate_per_minute: 30
wave_size: 2
requests:
  - name: speaker
    class: voice
    count: 1
    turns: 2
    shared_tokens: 20
    prompt_tokens: [10, 24]
    reply_tokens: 3
    ends: limit
    fill_context: false
    at_s: 50ms
