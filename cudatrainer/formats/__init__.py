"""The files that hold a network. docs/formats.md gives the layouts."""
