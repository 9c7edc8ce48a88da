"""From other trainers' data to Caissa's records (docs/data.md).

A file becomes a `Source` of bytes, a format's reader turns that into blocks of entries, and `normalise` turns
entries into records. `catalogue` lists the formats, `detect` tells them apart and `convert` runs the whole job.
"""
