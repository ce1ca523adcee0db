"""Shares the steps of a reduction among several blocks, as in split-K, and combines their partials."""

PARTS, PROGRAMS = "$parts", "$programs"
"""The dimensions that a workspace has before a tile's."""

IN_WORKSPACE, IN_CLUSTER = "$partials", "$cluster"
"""How the names of the tensors that hold partials begin."""
