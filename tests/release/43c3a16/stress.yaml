question: Is post-norm more sensitive?
arms: {pre: [], post: [norm_placement=post]}
stress: [1e-2, 1e-1]
match: none
seeds: 2
