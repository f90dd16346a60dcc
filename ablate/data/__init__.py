"""From a source of text to batches of tokens."""
