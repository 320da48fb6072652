"""`Adaptive` with no gradient: spread draws, walk uphill from the best, then weigh what was found.

Its constants were chosen by bench/spatial_accuracy.py.
"""
