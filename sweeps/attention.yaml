question: What do GQA, MQA and MLA give up for their smaller caches, at equal parameters?
arms:
  mha: [attention=mha]
  gqa: [attention=gqa]
  mqa: [attention=mqa]
  mla: [attention=mla]
