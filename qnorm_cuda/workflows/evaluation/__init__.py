"""Evaluating a model on a data set, from opening both to the report."""
