question: Which of nine recent ideas lower the loss at equal parameters?
arms:
  default: []
  value residual: [attention.value_residual=true]
  x0 shortcut: [residual=x0]
  U-net skips: [residual=unet]
  hyper-connections: [residual=hyper]
  Canon layers: [model.canon=true]
  DyT: [norm=dyt]
  multi-token prediction: [objective=multi_token]
  experts: [ffn=moe]
  Mamba-2 hybrid: [pattern=hybrid, pattern.mixer=mamba2]
screen: 5
