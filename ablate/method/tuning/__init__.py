"""Finding each arm's best setting, and how sure that is."""
