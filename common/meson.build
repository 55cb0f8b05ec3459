common_deps = [curl, jansson, libm, sodium, threads, utf8proc, xxhash]
common = declare_dependency(
  link_with: static_library('common',
    'arena.c',
    'buffer.c',
    'error.c',
    'file.c',
    'gguf.c',
    'log.c',
    'model_files.c',
    'safetensors.c',
    'tensor.c',
    'model_card.c',
    'token_index.c',
    'vocabulary.c',
    'vocabulary_folder.c',
    'vocabulary_gguf.c',
    include_directories: root, dependencies: common_deps),
  include_directories: root, dependencies: common_deps)
