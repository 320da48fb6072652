"""What is asked of each example: where a sampler should go, and how its draws become an answer."""
