"""A rank's memory, read from the allocator's own record."""

import torch


def peak_bytes(engine, data):
    """Train two steps. Return the most that the rank holds in tensors, its weights included."""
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
