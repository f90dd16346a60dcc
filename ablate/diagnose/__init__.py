"""Why a run went wrong, and what to try."""
