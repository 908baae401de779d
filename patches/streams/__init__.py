"""Opt-in: a random stream for each request or thread."""
