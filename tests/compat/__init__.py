"""This tree beside the released build: programs, peers and stored files of either must work with the other."""
