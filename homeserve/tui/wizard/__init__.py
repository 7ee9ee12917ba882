"""The screens of `homeserve setup`, one module for each step. The logic is in `setup.decisions`."""
