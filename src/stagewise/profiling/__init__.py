"""Measure the time and memory of layers, links and optimizers."""
