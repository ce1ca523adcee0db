"""From a traced kernel to the thread-level program of one target."""
