"""Running jobs: one in this process, or many on a pool of devices or through a Hydra launcher."""
