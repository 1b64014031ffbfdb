"""Stand in for DeepSpeed: its import paths, and the hosts that its command line names."""
