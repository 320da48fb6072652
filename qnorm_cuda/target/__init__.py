"""The model boundary: everything that users' models, labels and losses do is handled here."""
