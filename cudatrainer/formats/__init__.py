"""The files that hold a network, and how they are written safely. docs/formats.md gives the layouts."""
