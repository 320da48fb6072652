"""Long jobs that keep their state in a folder: training, and evaluating a data set."""
