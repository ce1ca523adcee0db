"""Races the operators against their peers on a GPU. `pantile bench` is its front end."""
