subdir('backend/cpu')

# All of the worker but main.c and backend/open.c, so that tests can link it with other backends.
worker_core = declare_dependency(
  link_with: static_library('worker_core', cpu_sources,
    link_with: cpu_kernels, dependencies: proto),
  dependencies: proto)
