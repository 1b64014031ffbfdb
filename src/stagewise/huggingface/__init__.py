"""Split, load and save Transformers' causal language models. Only `entry` can be imported without Transformers."""
