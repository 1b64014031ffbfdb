"""Split, load and save causal language models from Transformers."""
