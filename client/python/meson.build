python.extension_module(
  '_native',
  ['native/describe.c', 'native/module.c', 'native/replay.c', 'native/run.c'],
  dependencies: client,
  limited_api: '3.10',
  install: true,
  subdir: 'torch_gcd',
)
install_subdir('torch_gcd', install_dir: python.get_install_dir(), exclude_directories: '__pycache__',
               install_tag: 'python-runtime')
