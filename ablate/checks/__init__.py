"""Faults that make a part look better than it is, or do nothing at all, and faults of the machine."""
