# Each branch reads a softmax-weighted sum of all earlier branches' outputs.
kind: attention
