"""SLURM support: site files, planning and sharding, submission, and the entry point inside each job."""
