"""Compiles ahead of time, with no GPU, the kernels that some code would launch at any of its sizes.

`forms` records what the code asks of the operators, `patterns` finds how that follows the sizes, and `building` runs
the operators' host code at every size and compiles what it chooses. `models` lists the ways in which a model is run,
and `serving` those of a `PagedDecoder`.
"""
