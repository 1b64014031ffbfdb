"""Resume from DeepSpeed pipeline checkpoints, and export weights in their layout."""
