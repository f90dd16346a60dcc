question: Does pre-norm beat post-norm, and more so with depth? Are double and output norm as good?
baseline: pre
arms:
  pre: [norm_placement=pre]
  post: [norm_placement=post]
  double: [norm_placement=double]
  output: [norm_placement=output]
ladder:
  usual depth: [model.n_layers*=1]
  triple depth: [model.n_layers*=3]
