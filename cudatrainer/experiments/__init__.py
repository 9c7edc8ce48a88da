"""Sweeps over settings, and matches between nets."""
