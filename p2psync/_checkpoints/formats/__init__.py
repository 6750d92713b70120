"""The kinds of file that a checkpoint has, and how to tell them apart."""
