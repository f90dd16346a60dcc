# Attention, then the feed-forward branch on its result.
kind: serial
