"""Report and curves as PNG."""
