question: Does a short convolution before attention help?
plugins: [short_conv.py]
arms:
  plain: []
  short conv: [attention=short_conv]
