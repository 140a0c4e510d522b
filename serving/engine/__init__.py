"""`Engine`, `Scheduler` and `ModelRunner`: continuous batching, with decode steps in a graph."""
