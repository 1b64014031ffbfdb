"""The ranks of a job: their devices, their process groups, and how they learn of each other's failures."""
