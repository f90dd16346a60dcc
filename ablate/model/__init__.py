"""One transformer, composed from specs. It knows nothing of Hydra, wandb or files."""
