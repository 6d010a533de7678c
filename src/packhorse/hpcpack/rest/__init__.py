"""HPC Pack's REST API, under /hpc and /WindowsHPC. It only translates: the native routes do all of the work."""
