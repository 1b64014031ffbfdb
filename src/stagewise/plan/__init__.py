"""Schedule and simulate a training step. Plans are plain data, and need no tensors or process group."""
