question: In one pass over the data, do dropout and weight decay help?
arms:
  neither: [optimizer.weight_decay=0]
  weight decay: [optimizer.weight_decay=0.1]
  dropout: [optimizer.weight_decay=0, model.dropout=0.1]
