# GPT-2's 50,257 tokens, from the hub.
kind: pretrained
name: openai-community/gpt2
