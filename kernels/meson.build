kernel_sources = custom_target(
  input: ['attention.cuh', 'cuda.cuh', 'emu.cuh', 'emu_abi.h', 'fragments.cuh', 'mma_cuda.cuh',
          'mma_emu.cuh', 'philox.cuh', 'prelude.cuh', 'product.cuh', 'reduce.cuh'],
  output: 'kernel_sources.h',
  command: [python, files('../build-aux/embed.py'), '@OUTPUT@', '@INPUT@'],
)
