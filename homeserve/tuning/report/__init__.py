"""A replay's result for people: on a terminal, as a page, and as a spreadsheet."""
