# Both lists are also compiled for the emulator, with or without nvcc.
cuda_sources = files('blas.c', 'cuda.c', 'lane.c', 'memory.c', 'operations.c', 'pass.c', 'plan.c',
  'weights.c')
cuda_kernels = ['attention', 'convolution', 'delta', 'expand', 'experts', 'head_product', 'index',
  'matmul', 'rows', 'sample', 'streams', 'vision']

nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', version: '>=12.3',
  required: get_option('cuda'))
cuda_found = nvcc.found()
if not cuda_found
  subdir_done()
endif

# Meson's own CUDA support would have nvcc link the worker, against shared libraries.
fs = import('fs')
toolkit = run_command('realpath', nvcc.full_path(), check: true).stdout().strip()
toolkit = fs.parent(fs.parent(toolkit))
cuda_library_path = toolkit / (fs.is_dir(toolkit / 'lib64') ? 'lib64' : 'lib')
cuda_runtime = declare_dependency(
  compile_args: ['-isystem', toolkit / 'include'],
  link_args: '-Wl,-rpath,' + cuda_library_path,
  dependencies: [cc.find_library('cudart_static', dirs: cuda_library_path), threads,
    cc.find_library('dl'), cc.find_library('rt')])

# Without contraction, sums that are spelled alike round alike in every kernel.
nvcc_arguments = ['-std=c++17', '-O2', '--fmad=false', '-I', meson.project_source_root(),
  '-Xcompiler=-fPIC,-fno-exceptions,-fno-threadsafe-statics']
if get_option('werror')
  nvcc_arguments += '--Werror=all-warnings'
endif
foreach architecture : get_option('gpu_architectures')
  nvcc_arguments += '-gencode=arch=compute_@0@,code=sm_@0@'.format(architecture)
endforeach
nvcc_arguments += '-gencode=arch=compute_@0@,code=compute_@0@'.format(
  get_option('gpu_architectures')[-1])
# test_cuda_build.py looks for spills in the PTX.
kept = get_option('tests') ? ['--keep', '--keep-dir', '@BUILD_DIR@'] : []
compile_cuda = generator(nvcc, output: '@BASENAME@.cu.o', depfile: '@BASENAME@.cu.d',
  arguments: [nvcc_arguments, kept, '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'])

kernel_objects = []
foreach name : cuda_kernels
  kernel_objects += compile_cuda.process(name + '.cu')
endforeach

cublas_version = cc.get_define('CUBLAS_VER_MAJOR', prefix: '#include <cublas_v2.h>',
  dependencies: cuda_runtime)
# Only if it need not care for traps does the compiler convert weights to f16 with vectors.
cuda_backend = declare_dependency(
  compile_args: '-DDOGEAR_CUDA',
  link_with: static_library('cuda_backend', cuda_sources, kernel_objects,
    c_args: ['-DCUBLAS_LIBRARY="libcublas.so.@0@"'.format(cublas_version), '-fno-trapping-math'],
    dependencies: [common, cuda_runtime]),
  dependencies: cuda_runtime)
