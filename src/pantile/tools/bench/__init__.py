"""Times the operators against their baselines on a GPU: `pantile bench`."""
