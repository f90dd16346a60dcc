# The predicted rung takes over ten times the compute of the ladder's top rung.
# Few seeds are allowed, so that an undecided ladder cannot use up the time that the large rung needs.
question: Does a ladder of small models predict what three changes do in a larger one?
base: [parametrization=mup, parametrization.base_width=64, parametrization.base_head_dim=16, train.tokens_per_param=3.6]
arms:
  default: []
  ReLU: [activation=relu]
  ALiBi: [position=alibi]
  Canon layers: [model.canon=true]
ladder:
  half width: [model.d_model*=0.5]
  three quarters: [model.d_model*=0.75]
  usual width: [model.d_model*=1]
predict:
  double width: [model.d_model*=2]
tune: transfer
seeds: auto
max_seeds: 10
