# ENGINE=auto|cpu|cuda|rocm|vulkan chooses the engine build, and is remembered. ARGS goes to the command.
PYTHON ?= $(shell for p in python3 python3.14 python3.13 python3.12 python3.11 .venv/bin/python; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
NO_PYTHON = homeserve needs Python 3.11 or newer. Install it with `sudo apt install python3.11 python3.11-venv` \
	or `sudo dnf install python3.11`, or name one: make PYTHON=/path/to/python
INSTALL = $(or $(PYTHON),$(error $(NO_PYTHON))) -m scripts.install
BIN = .venv/bin

.PHONY: help run setup test lint install environment gpu-check gpu-check-offline

help:
	@echo 'make run      start the daemon          (ARGS="--model FILE --port 8000")'
	@echo 'make setup    choose a model and limits'
	@echo 'make test     run every check and test  (ARGS="-k scheduler")'
	@echo 'make lint     run the checks alone'
	@echo 'make install  set up .venv, then check and repair the engine  (ENGINE=auto|cpu|cuda|rocm|vulkan)'
	@echo 'make gpu-check          test and measure on the card, and print a report    (ARGS=--help)'
	@echo 'make gpu-check-offline  pack that for a box with no network                   (ARGS=--help)'

run: environment
	@exec $(BIN)/homeserve serve $(ARGS)

setup: environment
	@exec $(BIN)/homeserve setup $(ARGS)

# A file's tests stay in one process, and the files in order, so that they can share daemons.
# NumPy's idle threads spin, and would take the cores from the other processes.
PARALLEL = --numprocesses=logical --maxprocesses=4 --dist=loadfile --no-loadscope-reorder

test: NEEDS = --rpc
test: lint
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL) $(ARGS)

lint: environment
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-check: NEEDS = --rpc
gpu-check: environment
	@exec $(BIN)/python -m benchmarks.gpu_check $(ARGS)

gpu-check-offline: environment
	@exec $(BIN)/python -m benchmarks.gpu_check.offline $(ARGS)

install:
	@$(INSTALL) --check

# Returns at once when there is nothing to do.
environment:
	@$(INSTALL) $(NEEDS)
