# GPT-2's 50,257 tokens, from the hub.
kind: pretrained
name: openai-community/gpt2
separator: null  # the token that starts a document; null: the end-of-text token
