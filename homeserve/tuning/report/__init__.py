"""Show a replay's result on a terminal, as an HTML page, or as CSV."""
