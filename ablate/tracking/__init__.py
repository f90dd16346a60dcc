"""Everything about wandb."""
