"""U-SAMNet and its baselines: networks, training and evaluation."""
