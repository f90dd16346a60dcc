# norm_placement.yaml asks the same at two depths.
question: Are post-norm, double norm and output norm as good as pre-norm?
arms:
  pre: [norm_placement=pre]
  post: [norm_placement=post]
  double: [norm_placement=double]
  output: [norm_placement=output]
