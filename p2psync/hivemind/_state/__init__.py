"""An averager's state: serving it, loading it, and checking that it fits."""
