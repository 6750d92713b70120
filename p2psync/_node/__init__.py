"""The engine, its internal interface, and the trio and blocking fronts."""
