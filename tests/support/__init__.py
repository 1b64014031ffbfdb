"""Shared test helpers: multi-process ranks, a single-process reference loop, and the models to compare them on."""
