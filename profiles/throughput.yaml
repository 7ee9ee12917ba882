version: 1
summary: The most tokens a second in total, at the cost of longer pauses in each reply.

# Defaults for a config that names this profile. The config overrides them.
settings:
  limits:
    slots: 8
  scheduling:
    step_aim_s: null # always take full steps

# What `homeserve replay` aims for. homeserve/tuning/objective.py explains each key.
objective:
  prefer: throughput
  start_slots: 4
  context_tokens: 4k
  least_context_tokens: 2k
  target_slack: 5
  reading_tokens_per_s: 3
