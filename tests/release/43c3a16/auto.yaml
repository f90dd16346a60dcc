question: Is ReLU as good as SwiGLU?
arms: {swiglu: [], relu: [activation=relu]}
tune: {optimizer.lr: [1e-2, 1e-1, 1]}
match: none
seeds: auto
max_seeds: 5
