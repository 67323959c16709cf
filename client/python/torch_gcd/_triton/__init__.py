"""Users' Triton kernels. Nothing here imports Triton before a graph has one."""
