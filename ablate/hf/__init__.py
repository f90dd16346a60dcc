"""Hugging Face transformers' families as settings of ablate's one model: import and export."""
