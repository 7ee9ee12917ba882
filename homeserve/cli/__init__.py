"""The commands of `homeserve`, one module each. They parse flags, call other packages, and print."""
