"""What the engine's tests share: real ranks, a plain loop, and the models that both must train alike."""
