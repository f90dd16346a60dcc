# Fixed sines and cosines added to the embedding, as in 2017.
kind: sinusoidal
