"""The default method. Read method.py, plan.py, fit.py and score.py; docs/method.md has the maths.

Its constants were chosen by bench/accuracy.py, and those of its flags by bench/trust.py.
"""
