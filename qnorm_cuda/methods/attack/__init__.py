"""The search for a wrong class: method.py spends the budget, climb.py and windows.py search."""
