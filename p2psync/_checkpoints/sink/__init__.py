"""The receiver's side: from states to files."""
