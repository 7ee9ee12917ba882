"""`make gpu-check`: what only a card can show, in one report. docs/gpu.md explains each part."""
