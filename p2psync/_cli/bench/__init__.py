"""`p2psync bench`, in parts that the project's other benchmarks are built from too."""
