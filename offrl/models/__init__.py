"""Loading, running and exporting language models.

Shapes, here and in the packages above: N nodes of a tree, R rows, T target tokens, U distinct states (nodes that
predict a target), M live hypotheses, V vocabulary entries, D hidden size.
"""
