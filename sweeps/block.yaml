question: What does a parallel block change?
arms:
  serial: [block=serial]
  parallel: [block=parallel]
