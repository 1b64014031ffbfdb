"""Supply micro-batches from the user's data to the ranks that need them."""
