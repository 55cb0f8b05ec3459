# The kernels are compiled once for each instruction set, and cpu.c picks among them at run time.
kernel_sources = files('attention.c', 'convolution.c', 'delta.c', 'experts.c', 'head_product.c',
  'index.c', 'inputs.c', 'kernels.c', 'matmul.c', 'pairs.c', 'panel_rows.c', 'panels.c', 'rows.c',
  'sample.c', 'stint.c', 'streams.c', 'strips.c', 'tiles.c', 'vision.c')

instruction_sets = {'portable': []}
if host_machine.cpu_family() == 'x86_64'
  avx2 = ['-mavx2', '-mfma', '-mf16c']
  instruction_sets += {
    'avx2': ['-DSIMD_AVX2', avx2],
    'avx512': ['-DSIMD_AVX512', avx2, '-mavx512bw', '-mavx512dq', '-mavx512vl', '-mavx512vnni'],
  }
elif host_machine.cpu_family() == 'aarch64'
  instruction_sets += {'neon': ['-DSIMD_NEON', '-march=armv8.2-a+dotprod']}
endif

cpu_kernels = []
foreach name, arguments : instruction_sets
  # Fuzz targets run the portable kernels, and clang takes many minutes to instrument the others.
  unwatched = with_libfuzzer and name != 'portable' ? ['-fno-sanitize=all', '-O0', '-g0'] : []
  cpu_kernels += static_library('kernels_' + name, kernel_sources,
    c_args: [arguments, lighter_checks, unwatched, '-fno-math-errno'], dependencies: common)
endforeach

cpu_sources = files('cpu.c')
