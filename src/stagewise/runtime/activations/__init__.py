"""Keep or recompute the tensors that a backward pass needs."""
