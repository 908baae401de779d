"""The parts of the census, tools/census.py."""
