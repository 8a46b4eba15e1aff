"""A run's results as tables, figures and a page."""
