subdir('prompt')

# All that serves requests.
serving_deps = [prompt, proto, libevent]
serving = declare_dependency(
  link_with: static_library('serving',
    'api/answer.c',
    'api/api.c',
    'api/call.c',
    'api/completion.c',
    'api/document.c',
    'api/errand.c',
    'api/failure.c',
    'api/generation.c',
    'api/helpers.c',
    'api/openai_chat.c',
    'api/openai_messages.c',
    'api/openai_options.c',
    'api/openai_output.c',
    'api/openai_text.c',
    'api/routes.c',
    'api/status.c',
    'api/tokens.c',
    'api/param.c',
    'api/writer.c',
    'gateway.c',
    'http/access.c',
    'http/exchange.c',
    'http/listener.c',
    'prompt/reply.c',
    'route/ahead.c',
    'route/fleet.c',
    'route/placement.c',
    'route/router.c',
    'route/served_model.c',
    dependencies: serving_deps),
  dependencies: serving_deps)

dogear = executable('dogear',
  'cli/main.c',
  'cli/process.c',
  'cli/serve.c',
  'cli/supervisor.c',
  dependencies: serving, install: true)
