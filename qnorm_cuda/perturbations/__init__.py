"""What is random: the distributions of inputs around an example. None of them sees the model."""
