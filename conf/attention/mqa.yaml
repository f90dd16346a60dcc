# Multi-query attention: one key-value head.
defaults: [mha, _self_]
kind: mqa
