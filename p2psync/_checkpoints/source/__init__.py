"""The donor's side: from files to states."""
