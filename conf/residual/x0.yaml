# Before each layer, x = a x + b x0, where x0 is the embedding.
kind: x0
