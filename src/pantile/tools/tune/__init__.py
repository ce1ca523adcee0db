"""The tuner: it times a call under other schedules, and stores the winners where later calls find them."""
