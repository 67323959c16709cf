# These link only under -Dfuzz=true.
readers = files('readers.c', '../../daemon/cache/key.c', '../../daemon/cache/record.c',
                '../../daemon/server/parse.c')
executable('fuzz-readers', readers, '../../daemon/compiler/target.c', dependencies: [common, sodium],
           link_args: '-fsanitize=fuzzer', build_by_default: false)
executable('fuzz-compiler', readers, c_args: '-DWITH_COMPILER', dependencies: [compiler, sodium],
           link_args: '-fsanitize=fuzzer', build_by_default: false)
