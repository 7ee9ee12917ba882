"""The dashboard, `homeserve top`. Each panel is a function from a reading of `/status` to lines of text."""
