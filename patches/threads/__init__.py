"""What the other patches need of Python's own library: who works for whom, and whose value a mock saves."""
