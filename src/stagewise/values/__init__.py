"""Take apart, copy and encode whatever a layer returns."""
