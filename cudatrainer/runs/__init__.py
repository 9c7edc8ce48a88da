"""A run and its folder: how it starts or continues, what it records and saves, and what it reports."""
