"""The model as the pipeline sees it: layers, chunks of layers, and the weights that they hold."""
