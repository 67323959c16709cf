# It is never installed, and only tests/run asks for it.
wraps = []
foreach name : ['ir_new', 'ir_follow', 'session_applies', 'kernel_source']
  wraps += '-Wl,--wrap=' + name
endforeach
executable('gcdd-planted', 'planted.c', objects: gcdd.extract_all_objects(recursive: false),
           dependencies: daemon_needs, link_args: wraps, build_by_default: false)
