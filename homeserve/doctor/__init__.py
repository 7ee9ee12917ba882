"""The checks of `homeserve doctor`. They find problems and name the fix, and change nothing."""
