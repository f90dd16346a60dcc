"""Run and sweep folders: reading, writing, listing, cleaning and migrating them. Nothing here imports torch."""
