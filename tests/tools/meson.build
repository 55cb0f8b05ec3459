# Each NAME.c is a small driver for the Python tests, listed with what it links.
tools = {
  'dequantise': common,
  'drafts': worker,
  'hasty_gateway': serving,
  'logits': worker,
  'make_prompts': prompt,
  'products': worker,
  'resolve_model': common,
  'scale_picture': worker_core,
}

foreach name, deps : tools
  executable(name, name + '.c', dependencies: deps)
endforeach

foreach name, sources : engine_suites
  executable(name, sources, dependencies: [cmocka, worker])
endforeach

operations_sources = []
foreach name : ['attention', 'experts',
    'fixture', 'index', 'main', 'matmul', 'memory', 'mixer', 'recurrence', 'rows',
    'sample', 'streams']
  operations_sources += files('../operations' / name + '.c')
endforeach
executable('operations', operations_sources, dependencies: [cmocka, worker])
if cuda_found
  executable('fragments', compile_cuda.process('../gpu/fragments.cu'), dependencies: worker)
endif

shared_module('distant_volume', 'distant_volume.c', name_prefix: '',
  dependencies: cc.find_library('dl'))
