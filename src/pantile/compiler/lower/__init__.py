"""From the scheduled IR to the thread level, by one stateless rule for each op."""
