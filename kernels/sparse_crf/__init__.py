"""An approximate CRF for a network's scores, which skips the work that can't change the labels.

`policy.py` decides which labels and pixels take part. On a GPU, `cuda/` runs the whole approximation. On the CPU,
only the labels are pruned, and the exact lattice does the rest.
"""
