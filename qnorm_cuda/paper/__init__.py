"""The published experiments: their recipes, tables and figures."""
