"""Peers to measure the trainer against. docs/performance.md has the commands and the figures."""
