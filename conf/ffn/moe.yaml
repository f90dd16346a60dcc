# A mixture of experts. Each token passes through its best few, and none is dropped.
kind: moe
experts: 8
active: 2  # for each token
width: null  # of one expert; null: a token's experts add up to the dense FFN's width
shared: 0  # further experts that every token passes through
shared_width: null  # of one of those; null: as the others
shared_gate: false  # multiply their output by a sigmoid of the input
dense_layers: 0  # the first so many layers keep the usual MLP
scoring: softmax  # or sigmoid
renormalize: null  # the chosen scores add up to 1; null: unless only one is active
scale: 1.0  # multiplies them
groups: 1  # with active_groups: a token chooses only within its best groups of experts
active_groups: null
balance: 0.01  # the weight of each layer's balance loss, which is 1 for even loads
bias_rate: 0.0  # after each step, a bias on an expert's choice moves by this against its load; DeepSeek-V3 has 0.001
z_loss: 0.0  # the weight of the router's logsumexp squared
