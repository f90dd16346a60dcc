# Every combination of the given values, planned and checked before the first run starts.
_target_: hydra_plugins.ablate_plugins.GridSweeper
params: null
