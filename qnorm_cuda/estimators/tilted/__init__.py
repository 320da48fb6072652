"""`Adaptive` in the ℓ∞ box: search for tilts, freeze them, and weigh what they miss."""
