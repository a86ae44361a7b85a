"""Private. Makes two runs of a job draw the same random numbers and batches."""
