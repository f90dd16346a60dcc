# Each run in its own process, on this machine's GPUs or else its CPU cores.
_target_: hydra_plugins.ablate_plugins.PoolLauncher
devices: null  # such as [0,2], counted among the visible GPUs; null: all of them
jobs_per_gpu: 1
gpus_per_job: 1
cpu_jobs: null  # runs at a time where there is no GPU; null: one for each core
retries: 2  # after a crash
