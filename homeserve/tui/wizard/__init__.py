"""`homeserve setup`: seven steps from a bare box to proven limits. `setup.decisions` holds the decisions."""
