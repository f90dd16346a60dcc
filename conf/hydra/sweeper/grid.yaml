# Every combination of the given values, planned and checked before the first run starts.
params: null
