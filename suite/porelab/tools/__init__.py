"""The `pores`, `predict` and `export` tools for a user's images and trained networks. None needs Ray or SLURM."""
