# With -m, the same as `ablate sweep FILE`: match, tune, confirm and judge.
file: ???
settings: []  # replacements for the file's own keys, such as seeds=3
dry_run: false
json: false
