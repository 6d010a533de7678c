partition = {"name": "all", "scheduler": "slurm", "launcher": "srun", "environs": ["builtin"]}
site_configuration = {"systems": [{"name": "cluster", "hostnames": [".*"], "partitions": [partition]}]}
