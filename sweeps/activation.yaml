question: Do gated units beat plain ones at equal parameters, and does the gate matter?
arms:
  swiglu: [activation=swiglu]
  geglu: [activation=geglu]
  reglu: [activation=reglu]
  relu: [activation=relu]
  gelu: [activation=gelu]
