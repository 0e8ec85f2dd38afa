"""Images and masks: decoding, tiling, pore analysis, simulation, data sets, annotation and evaluation."""
