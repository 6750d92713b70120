"""The connections over which nodes arrange their lanes."""
