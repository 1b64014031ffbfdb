"""Describe a run: its summary, traces and logged values."""
