"""The input sets whose features a device lists by itself. Each is written once for both devices."""
