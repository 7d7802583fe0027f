"""A decoder's structure as data, and which way of running it that allows."""
