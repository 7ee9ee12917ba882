"""`make gpu-check`: what only a card can show, in one report. docs/reference/gpu.md explains each part."""
