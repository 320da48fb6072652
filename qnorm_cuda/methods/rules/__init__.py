"""The step rules of the search: how a candidate starts, how it improves, and when two have met."""
