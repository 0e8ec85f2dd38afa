"""Tables about runs of any kind: usage, failures, searches and custom results."""
