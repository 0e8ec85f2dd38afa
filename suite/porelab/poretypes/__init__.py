"""The pore-type study: the labeling rule, and classifiers that learn its labels from pixels."""
