"""How a question is answered. A method sees a `Problem`, and no particular perturbation."""
