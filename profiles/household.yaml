version: 1
summary: Several people at once, with a bound on how long anyone waits.

# Defaults for a config that names this profile. The config overrides them.
settings:
  limits:
    slots: 4

# What `homeserve replay` aims for. homeserve/tuning/objective.py explains each key.
objective:
  prefer: latency
  start_slots: 4
  context_tokens: 32k
  least_context_tokens: 8k
  step_s: 0.5
