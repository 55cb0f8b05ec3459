executable('eviction', 'eviction.c', dependencies: worker_core)
