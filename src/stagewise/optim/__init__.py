"""From gradients to new weights: reduce, clip, step and broadcast."""
