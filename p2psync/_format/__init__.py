"""A state as a tree, blobs and a manifest."""
