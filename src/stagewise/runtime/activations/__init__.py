"""Save or recompute the activations that a backward pass needs."""
