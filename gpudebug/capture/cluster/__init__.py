"""Records a Dask cluster: an agent on each worker, and a collector beside the client."""
