"""Carry out a plan: the executor, the wire and recomputation."""
