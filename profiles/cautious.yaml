version: 1
summary: The most memory left free, for a box that has other work to do.

# Defaults for a config that names this profile. The config overrides them.
settings:
  limits:
    slots: 2
  memory:
    headroom_bytes: 1.5GiB

# What `homeserve replay` aims for. homeserve/tuning/objective.py explains each key.
objective:
  prefer: headroom
  start_slots: 2
  context_tokens: 4k
  least_context_tokens: 4k
  step_s: 0.5
