"""A run's spec, its identity, and the job that carries both to wherever it is trained."""
