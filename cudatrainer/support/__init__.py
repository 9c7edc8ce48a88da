"""What knows nothing of chess or networks: values, text, safe writes, warnings, the compile cache and MPI."""
