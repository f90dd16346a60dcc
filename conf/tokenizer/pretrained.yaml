# Any hub name, or a path to a tokenizer.json. tokenizer=OWNER/MODEL is short for it.
kind: pretrained
name: null
