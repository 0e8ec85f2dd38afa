"""A Ray Tune sweep on a private Ray instance, and the process that supervises it."""
