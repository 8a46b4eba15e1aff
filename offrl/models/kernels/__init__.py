"""Triton kernels. Import one only behind `fast_paths.proven`, since a machine without a GPU has no Triton.

Their loops are `while` loops, because Triton's interpreter cannot take a `range` over a loaded bound.
"""
