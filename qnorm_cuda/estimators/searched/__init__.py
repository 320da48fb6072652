"""`Adaptive` in a unit cube: spread draws, walk uphill from the best, then weigh what was found."""
