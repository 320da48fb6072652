"""Rare events. Read method.py; then lean.py and anneal.py, or splitting.py where no gradient is.

Its constants were chosen by bench/failures.py.
"""
