# A trained vector per position added to the embedding, as in GPT-2.
kind: learned
