question: Does pre-norm beat post-norm once each has its own learning rate, and do double and output norm keep up?
base: [size=tiny]
baseline: pre
arms:
  pre: [norm_placement=pre]
  post: [norm_placement=post]
  double: [norm_placement=double]
  output: [norm_placement=output]
