"""What surrounds a step: the schedules, the stream of batches, validation, and the split over ranks."""
