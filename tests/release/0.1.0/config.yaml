# homeserve's settings. Edit them freely: `homeserve setup` keeps your changes and comments.
version: 1
# A GGUF file, hf:OWNER/REPO/FILE.gguf, or starter.
model: modèle.gguf
# What to aim for: solo, household, throughput or cautious.
profile: cautious
# auto, cpu, or cards separated by commas.
device: cpu
# CPU threads for the engine.
threads: 1
batching: static
chat_template: template.jinja
aliases: [llama3.2, café]

limits:
  # Requests generating at once. Others wait their turn.
  slots: 2
  # Tokens one conversation may hold. Never divided among slots.
  context: 8192
  # Tokens cached across all conversations.
  pool: 12288
  # The most tokens computed in one step.
  step_tokens: 256
  reply_tokens: 8000
  queue_length: 9
  queue_wait_s: 120
  body_bytes: 65536

listen:
  # Anything but loopback needs keys: `homeserve key add NAME`.
  host: 127.0.0.1
  port: 11500
  allowed_hosts: ['*.example.org']
  allowed_origins: ['https://chat.example.org']
  keyless_addresses: [127.0.0.2]

gpu:
  # Layers on the GPU. The rest run on the CPU.
  layers: 20
  # Layers whose experts stay in host RAM.
  experts_in_ram: 2
  split: [3, 1]

memory:
  # The cache's precision. q8_0 takes about half the memory of f16.
  kv_type: f32
  # Memory to leave free.
  headroom_bytes: 1MiB
  host_cache_bytes: 32MiB
  spare_sequences: 3

classes:
  voice:
    priority: 10
    first_token_s: 1.0e-06
    pause_s: 1.5
    pace_tokens_per_s: 6
    done_s: 20
    reply_tokens: 7900
  chat:
    priority: 11
    first_token_s: 4
    pause_s: 2
    pace_tokens_per_s: 7
    done_s: 60
    reply_tokens: 7901
  code:
    priority: 12
    first_token_s: 6
    pause_s: 3
    pace_tokens_per_s: 8
    done_s: 90
    reply_tokens: 7902
  document:
    priority: 13
    first_token_s: 40
    pause_s: 6
    pace_tokens_per_s: 2
    done_s: 300
    reply_tokens: 7903
  background:
    priority: 14
    first_token_s: 60
    pause_s: 10
    pace_tokens_per_s: 1
    done_s: 600
    reply_tokens: 1024

scheduling:
  step_aim_s: 0.2
  background_share: 0.3

supervision:
  hang_s: 45
  drain_s: 80
  idle_sleep_s: 7200

history:
  requests: 1234

# What a worst-case replay proved these limits on. `homeserve doctor` checks it still holds.
proof:
  model: 'modèle (712,864 bytes)'
  device: cpu
  engine: llama-cpp-python 0.3.38 (CPU)
  slots: 1
  context: 8192
  date: '2026-12-25'
