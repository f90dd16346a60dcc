"""What a run is trained on: devices, ranks, precision, memory and kernels."""
