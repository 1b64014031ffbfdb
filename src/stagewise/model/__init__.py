"""Define a model as layers, place chunks of them on stages, and index their parameters."""
