"""The estimators of Z_q, and their result."""
