question: Does a longer run change what ALiBi does?
base: [schedule=wsd]
arms: {rope: [], alibi: [position=alibi]}
ladder: {train.steps: [8, 16]}
tune: {optimizer.lr: [1e-2, 1e-1, 1]}
seeds: 2
