"""Kernels for passes of few tokens: in Triton for GPUs, and in C for CPUs."""
