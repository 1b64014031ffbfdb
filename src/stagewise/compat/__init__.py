"""What `import deepspeed` gives under `stagewise deepspeed`, and the hostfiles of its launcher."""
