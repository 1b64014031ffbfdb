"""Resume from the checkpoints of DeepSpeed's pipeline, and write weights in their layout."""
