subdir('backend/cpu')
subdir('backend/cuda')

worker_sources = files(
  'cache/audit.c',
  'cache/blocks.c',
  'cache/cache.c',
  'cache/evict.c',
  'cache/inventory.c',
  'cache/parked/catalog.c',
  'cache/parked/census.c',
  'cache/parked/deposit.c',
  'cache/parked/disk.c',
  'cache/parked/entry.c',
  'cache/parked/errand.c',
  'cache/parked/ledger.c',
  'cache/parked/lookup.c',
  'cache/parked/packing.c',
  'cache/parked/park.c',
  'cache/parked/pool.c',
  'cache/parked/pool_memory.c',
  'cache/parked/restore.c',
  'cache/parked/scribe.c',
  'cache/parked/store.c',
  'cache/parked/tiers.c',
  'cache/parked/writer.c',
  'cache/policy.c',
  'cache/prefix.c',
  'cache/survey.c',
  'cache/tree.c',
  'engine/batcher.c',
  'engine/budget.c',
  'engine/drafting.c',
  'engine/engine.c',
  'engine/grammar_automaton.c',
  'engine/grammar_lexicon.c',
  'engine/grammar_matcher.c',
  'engine/ngrams.c',
  'engine/parking.c',
  'engine/reasoning.c',
  'engine/sampler.c',
  'engine/schedule.c',
  'engine/sequence.c',
  'engine/steering.c',
  'engine/step.c',
  'engine/trials.c',
  'identity.c',
  'model/control_vectors.c',
  'model/families/llama.c',
  'model/families/qwen3.c',
  'model/families/qwen3_5.c',
  'model/forward.c',
  'model/layers/attention.c',
  'model/layers/delta.c',
  'model/layers/feed_forward.c',
  'model/load.c',
  'model/loader.c',
  'model/parts.c',
  'model/pass.c',
  'model/rope.c',
  'pulse.c',
  'server.c',
  'worker.c',
)

# All of the worker but main.c and backend/open.c, so that tests can link it with other backends.
worker_core = declare_dependency(
  link_with: static_library('worker_core', worker_sources, cpu_sources,
    link_with: cpu_kernels, dependencies: [proto, systemd]),
  dependencies: [proto, systemd])

backends = cuda_found ? [cuda_backend, worker_core] : [worker_core]
worker = declare_dependency(
  link_with: static_library('backends', 'backend/open.c', dependencies: backends),
  dependencies: backends)

executable('dogear-worker', 'main.c', dependencies: worker, install: true)
