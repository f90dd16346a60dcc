"""Branches that mix information across positions."""
