"""From files to batches: importers, skip rules, sampling, features, and the order that the kernels want."""
