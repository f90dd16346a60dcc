# Kimi Delta Attention: gated DeltaNet with a decay for each key channel.
defaults: [gated_deltanet, _self_]
kind: kda
