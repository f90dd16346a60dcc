"""From run folders to verdicts. Nothing here imports torch."""
