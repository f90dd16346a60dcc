"""The training step, and what records it."""
