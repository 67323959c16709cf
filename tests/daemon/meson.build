wraps = []
foreach name : ['malloc', 'calloc', 'realloc', 'pwrite64', 'ftruncate64', 'fdatasync']
  wraps += '-Wl,--wrap=' + name
endforeach
executable('gcdd-faulty', 'faults.c', objects: gcdd.extract_all_objects(recursive: false),
           dependencies: daemon_needs, link_args: wraps)
executable('replays', 'replays.c', include_directories: '../../client/include', link_with: libgcd)
# The tests build these themselves, also where there is no meson. Here they are only for the linter.
shared_module('fake_nvrtc', 'fake_nvrtc.c', build_by_default: false)
shared_module('fake_cublas', 'fake_cublas.c', build_by_default: false)
shared_module('fake_cudnn', 'fake_cudnn.c', build_by_default: false)
shared_module('fake_driver', 'fake_driver.c', build_by_default: false)
shared_module('fake_shim', '../torch/fake_shim.c', build_by_default: false)
