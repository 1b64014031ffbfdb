"""Execute a plan: the executor, activation checkpointing and deferred weight gradients."""
