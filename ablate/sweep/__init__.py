"""Many runs: planning them, and a pool of devices to train them on."""
