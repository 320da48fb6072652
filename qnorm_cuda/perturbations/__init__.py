"""The sets of inputs that the estimators average over."""
