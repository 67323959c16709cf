project('gcd', 'c', version: '0.1.0', meson_version: '>= 1.3',
        default_options: ['c_std=gnu11', 'warning_level=2', 'buildtype=debugoptimized'])

cc = meson.get_compiler('c')
# Structs are often initialised in part, which zeroes the rest.
add_project_arguments('-D_GNU_SOURCE', '-Wshadow', '-Wvla', '-Wno-missing-field-initializers',
                      language: 'c')
# Libraries that are linked in stay private, so they cannot clash with a program's own copies.
add_project_link_arguments('-Wl,--exclude-libs,ALL', language: 'c')
if get_option('fuzz')
  add_project_arguments('-fsanitize=fuzzer-no-link', '-DFUZZING', language: 'c')
endif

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
# Each library that is linked statically needs its notice in THIRD_PARTY_NOTICES.
protobuf = dependency('libprotobuf-c', static: true)
libuv = dependency('libuv-static', 'libuv', static: true)
sqlite = cc.find_library('sqlite3', static: true)
sodium = dependency('libsodium', static: true)
hiredis = [dependency('hiredis').partial_dependency(compile_args: true, includes: true),
           cc.find_library('hiredis', static: true)]
jansson = dependency('jansson', static: true)
install_data('THIRD_PARTY_NOTICES', install_tag: 'runtime',
             install_dir: wheel ? package_dir : get_option('datadir') / 'doc/gcd')

subdir('proto')

common_sources = files(
  'common/abilities.c',
  'common/arena.c',
  'common/bundle.c',
  'common/cli.c',
  'common/dtype.c',
  'common/error.c',
  'common/graph/lexer.c',
  'common/graph/parse.c',
  'common/graph/print.c',
  'common/graph/validate.c',
  'common/log.c',
  'common/plan/choices.c',
  'common/plan/library.c',
  'common/plan/print.c',
  'common/plan/steps.c',
  'common/plan/validate.c',
  'common/printable.c',
  'common/settings.c',
  'common/size.c',
  'common/system/ceilings.c',
  'common/system/file.c',
  'common/system/mounts.c',
  'common/system/paths.c',
  'common/system/peers.c',
  'common/system/replacement.c',
  'common/table.c',
  'common/text.c',
  'common/wire.c',
)
subdir('daemon/compiler')
daemon_sources = files(
  'daemon/build/builds.c',
  'daemon/build/dry_runs.c',
  'daemon/build/kernels.c',
  'daemon/build/verdicts.c',
  'daemon/cache/counters.c',
  'daemon/cache/database.c',
  'daemon/cache/difference.c',
  'daemon/cache/entries.c',
  'daemon/cache/evict.c',
  'daemon/cache/key.c',
  'daemon/cache/ledger.c',
  'daemon/cache/record.c',
  'daemon/cache/report.c',
  'daemon/cache/scan.c',
  'daemon/cache/schema.c',
  'daemon/cache/storage.c',
  'daemon/cache/why.c',
  'daemon/main.c',
  'daemon/remote/fleet.c',
  'daemon/remote/redis.c',
  'daemon/requests/admin.c',
  'daemon/requests/requests.c',
  'daemon/server/address.c',
  'daemon/server/config.c',
  'daemon/server/connection.c',
  'daemon/server/loop.c',
  'daemon/server/parse.c',
  'daemon/server/recent.c',
  'daemon/server/reply.c',
  'daemon/server/server.c',
  'daemon/toolchain/cxx.c',
  'daemon/toolchain/nvrtc.c',
  'daemon/toolchain/toolchain.c',
  'daemon/workers/quarantine.c',
  'daemon/workers/workers.c',
)
subdir('client/lib')

build_info = custom_target(
  output: 'build_info.h',
  depfile: 'build_info.d',
  command: [python, files('build-aux/build_info.py'), '@OUTPUT@', '@DEPFILE@', meson.project_version(),
            '@0@'.format(get_option('b_sanitize')), wheel ? '' : cuda_dir],
)
subdir('kernels')

common = declare_dependency(
  link_with: static_library('common', common_sources, proto_sources, build_info,
                            dependencies: [protobuf, system], gnu_symbol_visibility: 'hidden'),
  sources: [proto_headers, build_info],
  include_directories: '.',
  dependencies: [protobuf, system],
)
compiler = declare_dependency(
  link_with: static_library('compiler', compiler_sources, dependencies: [common, sodium]),
  dependencies: common,
)
client_needs = [common, jansson, sodium]
client_library = static_library('client', client_sources, dependencies: [client_needs, cuda],
                                gnu_symbol_visibility: 'hidden')
client = declare_dependency(link_with: client_library, dependencies: client_needs)

daemon_needs = [compiler, cuda, libuv, sqlite, sodium, hiredis]
gcdd = executable('gcdd', daemon_sources, kernel_sources, dependencies: daemon_needs,
                  install: true, install_dir: bin_dir)
gcd_run = executable('gcd-run', 'client/tools/gcd-run.c', 'client/tools/data.c',
                     'client/tools/exported.c', 'client/tools/sample.c', 'client/tools/show.c',
                     dependencies: client, install: true, install_dir: bin_dir)
gcd_stat = executable('gcd-stat', 'client/tools/gcd-stat.c', 'client/tools/figures.c',
                      dependencies: [client, jansson], install: true, install_dir: bin_dir)
gcd_ctl = executable('gcd-ctl', 'client/tools/gcd-ctl.c', dependencies: client,
                     install: true, install_dir: bin_dir)

# A wheel cannot hold the links that a versioned library needs.
lib_dir = wheel ? package_dir / 'lib' : get_option('libdir')
libgcd = shared_library('gcd', objects: client_library.extract_all_objects(recursive: false),
                        dependencies: client_needs, kwargs: wheel ? {} : {'soversion': 0},
                        link_args: '-Wl,--wrap=stdin', # client/lib/export/folder.c says why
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
foreach example : ['decode', 'mlp']
  executable(example, 'client/examples' / example + '.c', include_directories: 'client/include',
             link_with: libgcd, dependencies: system)
endforeach

if wheel
  subdir('client/python')
elif meson.can_run_host_binaries()
  programs = {'gcdd': gcdd, 'gcd-ctl': gcd_ctl, 'gcd-run': gcd_run, 'gcd-stat': gcd_stat}
  foreach name, program : programs
    custom_target(output: name + '.1', capture: true,
                  command: [python, files('build-aux/man_page.py'), program, programs.keys()],
                  install: true, install_dir: get_option('mandir') / 'man1', install_tag: 'man')
  endforeach
endif
if get_option('tests')
  subdir('tests/daemon')
  subdir('tests/unit')
endif
subdir('tests/fuzz')
subdir('tests/planted')
