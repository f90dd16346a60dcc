# FineWeb-Edu's 100-billion-token sample, streamed up to the run's budget.
defaults: [hub, _self_]
name: HuggingFaceFW/fineweb-edu
subset: sample-100BT
