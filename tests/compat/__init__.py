"""What users keep from a release: the files that it stored, and programs that use its names.

`releases/` holds what each release wrote, named for its commit. Never write one again with later code.
"""
