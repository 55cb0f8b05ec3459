executable('eviction', 'eviction.c', dependencies: worker_core)
executable('checkpoints', 'checkpoints.c', dependencies: worker)
executable('attention', 'attention.c', dependencies: worker)
executable('masks', 'masks.c', dependencies: [prompt, worker_core])
