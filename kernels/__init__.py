"""The network's arithmetic. This package opens no file, owns no buffer and knows nothing of `cudatrainer`."""
