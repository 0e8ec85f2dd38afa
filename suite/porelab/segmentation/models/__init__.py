"""Network architectures. `porelab.core.model_registry` maps model names to them.

The names of submodule, parameter and buffer attributes are the keys of saved weights, and must not change.
"""
