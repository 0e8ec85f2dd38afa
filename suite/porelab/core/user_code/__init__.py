"""Discovery, hashing and importing of the user's own models and functions."""
