"""Questions that take many runs: sweep files, multiruns, matching and the protocol."""
