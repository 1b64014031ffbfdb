"""Save a run, resume it on any layout, and export its weights."""
