"""What is measured besides the loss. Each measure declares its needs and its metrics."""
