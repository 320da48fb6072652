"""Training by any of the objectives, in a run folder that always resumes."""
