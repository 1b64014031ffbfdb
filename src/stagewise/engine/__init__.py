"""Build the parts of a training job, and run its steps."""
