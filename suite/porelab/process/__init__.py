"""Melt pools, defect criteria, rewards and the Gymnasium environment. Importing it registers `porelab/LPBF-v0`."""

import gymnasium

gymnasium.register("porelab/LPBF-v0", "porelab.process.environment:LPBF")
