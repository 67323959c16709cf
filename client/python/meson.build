native_sources = files(
  'native/constants.c',
  'native/describe.c',
  'native/export.c',
  'native/marshal.c',
  'native/module.c',
  'native/objects.c',
  'native/retry.c',
  'native/replay.c',
  'native/run.c',
  'native/shim.c',
  'native/tape.c',
  'native/torch_host.c',
  'native/torch_library.c',
)
python.extension_module(
  '_native',
  native_sources,
  dependencies: client,
  limited_api: '3.10',
  install: true,
  subdir: 'torch_gcd',
)
install_subdir('torch_gcd', install_dir: python.get_install_dir(), exclude_directories: '__pycache__',
               install_tag: 'python-runtime')
python.install_sources('_torch_gcd_autoload.py')
