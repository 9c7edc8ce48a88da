"""Networks on the host: what an architecture is, the presets, and a net's weights as floats and as integers."""
