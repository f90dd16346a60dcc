# RoPE rotates every dimension of a multi-head key, and only a small shared part of MLA's. ALiBi treats the two alike.
question: Does MLA's gap to multi-head attention come from rotary positions?
factorial:
  attention: [mha, mla]
  position: [rope, alibi]
