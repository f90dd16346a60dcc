"""One attention computation over several back ends."""
