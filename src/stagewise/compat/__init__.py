"""DeepSpeed compatibility: its import paths, and the hostfiles of its launcher."""
