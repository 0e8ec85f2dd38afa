"""Detection of images that show the same scene, and of the groups that a split must not divide."""
