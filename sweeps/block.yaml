question: What does a parallel block cost in quality?
arms:
  serial: [block=serial]
  parallel: [block=parallel]
