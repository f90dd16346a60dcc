# The cross-entropy of the next token.
kind: next_token
