# Also predict further tokens, through the same head. The reported loss stays that of the next token.
kind: multi_token
ahead: 2  # further tokens
weight: 0.5  # the i-th one's loss is multiplied by weight^i
