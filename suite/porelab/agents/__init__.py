"""Reinforcement learning agents built on RLlib. No other porelab package imports RLlib."""
