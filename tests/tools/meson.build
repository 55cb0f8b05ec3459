# Each NAME.c is a small driver for the Python tests, listed with what it links.
tools = {
  'hasty_gateway': serving,
  'logits': worker,
  'make_prompts': prompt,
  'resolve_model': common,
}

foreach name, deps : tools
  executable(name, name + '.c', dependencies: deps)
endforeach

foreach name, sources : engine_suites
  executable(name, sources, dependencies: [cmocka, worker])
endforeach
