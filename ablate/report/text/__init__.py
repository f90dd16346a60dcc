"""All English about findings."""
