question: Does a lower learning rate lose?
arms: {high: [optimizer.lr=1e-1], low: [optimizer.lr=1e-3]}
tune: none
seeds: 2
