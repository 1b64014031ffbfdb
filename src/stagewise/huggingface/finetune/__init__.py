"""What `stagewise finetune` does: read the data, turn it into rows of tokens, and train on them."""
