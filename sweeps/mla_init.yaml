question: Does MLA's gap to multi-head attention depend on the initial weights?
factorial:
  attention: [mha, mla]
  init: [fan_in, gpt2]
