"""`p2psync run --share`: a folder that every machine of a job has, as a cluster has its shared disk."""
