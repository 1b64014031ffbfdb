"""Run a plan's copies between the device and the host."""
