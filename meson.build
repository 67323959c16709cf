project('gcd', 'c', version: '0.1.0', meson_version: '>= 1.3',
        default_options: ['c_std=gnu11', 'warning_level=2', 'buildtype=debugoptimized'])

cc = meson.get_compiler('c')
# Structs are often initialised in part, which zeroes the rest.
add_project_arguments('-D_GNU_SOURCE', '-Wshadow', '-Wvla', '-Wno-missing-field-initializers',
                      language: 'c')
# Libraries that are linked in stay private, so they cannot clash with a program's own copies.
add_project_link_arguments('-Wl,--exclude-libs,ALL', language: 'c')

python = import('python').find_installation(pure: false)
wheel = get_option('wheel')
package_dir = wheel ? python.get_install_dir() / 'torch_gcd' : ''
bin_dir = wheel ? package_dir / 'bin' : get_option('bindir')

cuda_search = run_command(python, files('build-aux/find_cuda.py'), get_option('cuda'), check: false)
if cuda_search.returncode() != 0
  error(cuda_search.stderr())
endif
cuda_dir = cuda_search.stdout().strip()
cuda = declare_dependency(compile_args: ['-idirafter', cuda_dir / 'include'])

system = [dependency('threads'), cc.find_library('m'), cc.find_library('dl')]
protobuf = dependency('libprotobuf-c', static: true)
libuv = dependency('libuv-static', 'libuv', static: true)
sqlite = cc.find_library('sqlite3', static: true)
sodium = dependency('libsodium', static: true)
jansson = dependency('jansson', static: true)

subdir('proto')

common_sources = files(
  'common/arena.c',
  'common/cli.c',
  'common/dtype.c',
  'common/error.c',
  'common/file.c',
  'common/graph_parse.c',
  'common/graph_print.c',
  'common/graph_validate.c',
  'common/lexer.c',
  'common/log.c',
  'common/places.c',
  'common/plan_print.c',
  'common/plan_validate.c',
  'common/size.c',
  'common/table.c',
  'common/text.c',
  'common/wire.c',
)
compiler_sources = files(
  'daemon/compiler/algebra/divide.c',
  'daemon/compiler/algebra/expr.c',
  'daemon/compiler/algebra/range.c',
  'daemon/compiler/compiler.c',
  'daemon/compiler/emit/emit.c',
  'daemon/compiler/emit/share.c',
  'daemon/compiler/emit/signature.c',
  'daemon/compiler/emit/spell.c',
  'daemon/compiler/emit/stages.c',
  'daemon/compiler/fuse/body.c',
  'daemon/compiler/fuse/fuse.c',
  'daemon/compiler/fuse/store.c',
  'daemon/compiler/grad/derivatives.c',
  'daemon/compiler/grad/differentiate.c',
  'daemon/compiler/grad/min_cut.c',
  'daemon/compiler/grad/partition.c',
  'daemon/compiler/grad/saved.c',
  'daemon/compiler/ir/build.c',
  'daemon/compiler/ir/dims.c',
  'daemon/compiler/ir/marks.c',
  'daemon/compiler/ir/ops.c',
  'daemon/compiler/ir/place.c',
  'daemon/compiler/ir/print.c',
  'daemon/compiler/ir/program.c',
  'daemon/compiler/ir/verify.c',
  'daemon/compiler/ir/views.c',
  'daemon/compiler/job.c',
  'daemon/compiler/lower/args.c',
  'daemon/compiler/lower/foreach.c',
  'daemon/compiler/lower/lower.c',
  'daemon/compiler/lower/opaque.c',
  'daemon/compiler/lower/outputs.c',
  'daemon/compiler/lower/promote.c',
  'daemon/compiler/lower/rules_activation.c',
  'daemon/compiler/lower/rules_arithmetic.c',
  'daemon/compiler/lower/rules_attention.c',
  'daemon/compiler/lower/rules_convolution.c',
  'daemon/compiler/lower/rules_creation.c',
  'daemon/compiler/lower/rules_indexing.c',
  'daemon/compiler/lower/rules_loss.c',
  'daemon/compiler/lower/rules_matmul.c',
  'daemon/compiler/lower/rules_norm.c',
  'daemon/compiler/lower/rules_pool.c',
  'daemon/compiler/lower/rules_random.c',
  'daemon/compiler/lower/rules_rearrange.c',
  'daemon/compiler/lower/rules_reduction.c',
  'daemon/compiler/lower/rules_softmax.c',
  'daemon/compiler/lower/rules_view.c',
  'daemon/compiler/lower/value.c',
  'daemon/compiler/lower/window.c',
  'daemon/compiler/passes/cse.c',
  'daemon/compiler/passes/dead_code.c',
  'daemon/compiler/passes/fold.c',
  'daemon/compiler/passes/layout.c',
  'daemon/compiler/passes/pad_products.c',
  'daemon/compiler/passes/split_reductions.c',
  'daemon/compiler/passes/writes.c',
  'daemon/compiler/plan/batch.c',
  'daemon/compiler/plan/plan.c',
  'daemon/compiler/plan/reuse.c',
  'daemon/compiler/plan/sizes.c',
  'daemon/compiler/schedule/schedule.c',
  'daemon/compiler/target.c',
)
daemon_sources = files(
  'daemon/cache/cache.c',
  'daemon/cache/database.c',
  'daemon/cache/key.c',
  'daemon/cache/report.c',
  'daemon/main.c',
  'daemon/server/builds.c',
  'daemon/server/connection.c',
  'daemon/server/requests.c',
  'daemon/server/server.c',
  'daemon/server/workers.c',
  'daemon/toolchain/host.c',
  'daemon/toolchain/nvrtc.c',
  'daemon/toolchain/toolchain.c',
)
client_sources = files(
  'client/lib/api.c',
  'client/lib/api_graph.c',
  'client/lib/api_run.c',
  'client/lib/conditions.c',
  'client/lib/cublas.c',
  'client/lib/cuda.c',
  'client/lib/daemon.c',
  'client/lib/emulator.c',
  'client/lib/fibers.c',
  'client/lib/host.c',
  'client/lib/program.c',
  'client/lib/run.c',
  'client/lib/shim.c',
  'client/lib/start.c',
  'client/lib/torch_host.c',
  'client/lib/torch_library.c',
)

build_info = custom_target(
  output: 'build_info.h',
  depfile: 'build_info.d',
  command: [python, files('build-aux/build_info.py'), '@OUTPUT@', '@DEPFILE@', meson.project_version(),
            '@0@'.format(get_option('b_sanitize')), wheel ? '' : cuda_dir],
)
kernel_sources = custom_target(
  input: ['kernels/cuda.cuh', 'kernels/emu.cuh', 'kernels/emu_abi.h', 'kernels/philox.cuh',
          'kernels/prelude.cuh', 'kernels/reduce.cuh'],
  output: 'kernel_sources.h',
  command: [python, files('build-aux/embed.py'), '@OUTPUT@', '@INPUT@'],
)

common = declare_dependency(
  link_with: static_library('common', common_sources, proto_sources, build_info,
                            dependencies: [protobuf, system], gnu_symbol_visibility: 'hidden'),
  sources: [proto_headers, build_info],
  include_directories: '.',
  dependencies: [protobuf, system],
)
compiler = declare_dependency(
  link_with: static_library('compiler', compiler_sources, dependencies: common),
  dependencies: common,
)
client_library = static_library('client', client_sources, dependencies: [common, cuda],
                                gnu_symbol_visibility: 'hidden')
client = declare_dependency(link_with: client_library, dependencies: common)

executable('gcdd', daemon_sources, kernel_sources,
           dependencies: [compiler, cuda, libuv, sqlite, sodium], install: true, install_dir: bin_dir)
executable('gcd-run', 'client/tools/gcd-run.c', 'client/tools/sample.c', dependencies: client,
           install: true, install_dir: bin_dir)
executable('gcd-stat', 'client/tools/gcd-stat.c', dependencies: [client, jansson],
           install: true, install_dir: bin_dir)
executable('gcd-ctl', 'client/tools/gcd-ctl.c', dependencies: client,
           install: true, install_dir: bin_dir)

# A wheel cannot hold the links that a versioned library needs.
lib_dir = wheel ? package_dir / 'lib' : get_option('libdir')
libgcd = shared_library('gcd', objects: client_library.extract_all_objects(recursive: false),
                        dependencies: common, kwargs: wheel ? {} : {'soversion': 0},
                        install: true, install_dir: lib_dir)
install_data('client/include/gcd.h', install_tag: 'devel',
             install_dir: wheel ? package_dir / 'include' : get_option('includedir'))
configure_file(
  input: 'client/gcd.pc.in',
  output: 'gcd.pc',
  configuration: {
    'version': meson.project_version(),
    'includedir': wheel ? '${pcfiledir}/../../include' : get_option('prefix') / get_option('includedir'),
    'libdir': wheel ? '${pcfiledir}/..' : get_option('prefix') / lib_dir,
  },
  install_dir: lib_dir / 'pkgconfig',
)
executable('mlp', 'client/examples/mlp.c', include_directories: 'client/include', link_with: libgcd,
           dependencies: system)

if wheel
  subdir('client/python')
endif
if get_option('tests')
  subdir('tests/unit')
endif
