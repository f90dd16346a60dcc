# Any hub name, or a path to a tokenizer.json. tokenizer=OWNER/MODEL is short for it.
kind: pretrained
name: null
separator: null  # the token that starts a document; null: the end-of-text token
