kernel_sources = custom_target(
  input: ['async_cuda.cuh', 'async_emu.cuh', 'attention.cuh', 'cuda.cuh', 'emu.cuh', 'emu_abi.h',
          'flash.cuh', 'fragments.cuh', 'gemm.cuh',
          'hopper_cuda.cuh', 'hopper_emu.cuh', 'mma_cuda.cuh',
          'mma_emu.cuh', 'philox.cuh', 'prelude.cuh', 'product.cuh', 'reduce.cuh', 'stage.cuh',
          'stream.cuh', 'tile.cuh', 'tile_hopper.cuh', 'tile_warps.cuh'],
  output: 'kernel_sources.h',
  command: [python, files('../build-aux/embed.py'), '@OUTPUT@', '@INPUT@'],
)
