"""Markov chains and fitted proposals: a state, a step and its diagnostics each."""
