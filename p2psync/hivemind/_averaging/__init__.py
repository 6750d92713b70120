"""An averager's all-reduce rounds, carried on lanes."""
