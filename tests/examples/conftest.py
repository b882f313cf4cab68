from tests.support.slurm import cluster, daemons  # noqa: F401
