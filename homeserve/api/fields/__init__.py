"""The parts of a request body that dialects share. Each is read in every spelling, on every route."""
