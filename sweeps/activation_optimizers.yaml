question: Do gated units beat plain ones at equal parameters, and does the answer depend on the optimizer?
arms:
  swiglu: [activation=swiglu]
  geglu: [activation=geglu]
  reglu: [activation=reglu]
  relu: [activation=relu]
  gelu: [activation=gelu]
across: {optimizer: [adamw, muon]}
