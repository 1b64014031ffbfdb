"""Plans as pure data: no tensors and no process group."""
