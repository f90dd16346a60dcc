# TinyStories with its own validation split, streamed up to the run's budget.
defaults: [hub, _self_]
name: roneneldan/TinyStories
val_split: validation
