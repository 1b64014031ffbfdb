"""Split an existing module into layers, with no knowledge of Transformers."""
