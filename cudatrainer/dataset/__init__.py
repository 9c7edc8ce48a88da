"""From files of training records to batches: records, skip rules, sampling, features and loading."""
