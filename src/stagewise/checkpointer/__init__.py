"""Save, load and export checkpoints."""
