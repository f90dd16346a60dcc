# A sweep file: match, tune, confirm and judge. `ablate sweep` sets these keys.
_target_: hydra_plugins.ablate_plugins.StudySweeper
file: ???
settings: []  # replacements for the file's own keys, such as seeds=3
dry_run: false
json: false
