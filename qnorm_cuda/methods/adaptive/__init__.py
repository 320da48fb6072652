"""The default method. Read method.py, then fit.py, then score.py; docs/method.md has the maths.

Its constants were chosen by bench/accuracy.py, and those of its flags by bench/trust.py.
"""
