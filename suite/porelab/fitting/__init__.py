"""PyTorch code shared by all studies: the training loop, hardware selection, optimization, checkpoints and weights."""
