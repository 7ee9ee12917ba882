version: 1
summary: The fastest single reply, for one person at a time.

# Defaults for a config that names this profile. The config overrides them.
settings:
  limits:
    slots: 1

# What `homeserve replay` aims for. homeserve/tuning/objective.py explains each key.
objective:
  prefer: reply_speed
  start_slots: 1
  context_tokens: 32k
  least_context_tokens: 8k
  step_s: 0.5
