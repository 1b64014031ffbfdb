"""Measure the model and the machines, and keep the engine supplied with a plan."""
