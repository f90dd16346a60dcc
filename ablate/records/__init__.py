"""Run and sweep folders, read and written in this one place."""
