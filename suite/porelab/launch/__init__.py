"""Job expansion and execution, on the local machine or through SLURM."""
