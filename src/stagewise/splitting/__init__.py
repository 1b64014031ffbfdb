"""Split an existing module into layers. This package does not depend on Transformers."""
