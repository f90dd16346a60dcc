"""Measuring speed: throughput, peers and the operator profile."""
