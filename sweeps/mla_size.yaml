question: Does MLA's gap to multi-head attention close in a larger model?
arms:
  mha: [attention=mha]
  mla: [attention=mla]
ladder:
  usual size: [model.d_model*=1]
  twice the width and steps: [model.d_model*=2, train.steps*=2]
