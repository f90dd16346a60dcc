"""From a plan and its outcomes to findings. It knows nothing of transformers, Hydra, files or English."""
