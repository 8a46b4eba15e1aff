"""Reading a dataset of `offrl generate`: to look at it, and to export it."""
