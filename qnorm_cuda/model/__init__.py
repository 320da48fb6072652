"""The user's model and task, and one batch of them as a function that the methods can sample."""
