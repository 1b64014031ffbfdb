"""After the last backward pass: sum the gradients, clip them, and step."""
