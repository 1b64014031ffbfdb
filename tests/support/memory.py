"""Measure a rank's peak memory from the profiler's allocation events."""

import torch


def peak_bytes(engine, data):
    """Train two steps. Return the rank's peak tensor memory in bytes, including its weights."""
    weights = sum(tensor.nbytes for tensor in (*engine.module.parameters(), *engine.module.buffers()))
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        for _ in range(2):
            engine.train_batch(data)
    level = peak = 0
    for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            level += event.nbytes()
            peak = max(peak, level)
    return weights + peak
