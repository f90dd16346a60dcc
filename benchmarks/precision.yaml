question: Does the fast path change the answer?
match: none
tune: none
arms:
  fp32 eager: [train.precision=fp32, train.compile=false]
  bf16 compiled: [train.precision=bf16, train.compile=true]
