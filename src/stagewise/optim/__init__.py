"""Turn gradients into new weights: reduce, clip, step and broadcast."""
