kernel_sources = custom_target(
  input: ['cuda.cuh', 'emu.cuh', 'emu_abi.h', 'philox.cuh', 'prelude.cuh', 'reduce.cuh'],
  output: 'kernel_sources.h',
  command: [python, files('../build-aux/embed.py'), '@OUTPUT@', '@INPUT@'],
)
