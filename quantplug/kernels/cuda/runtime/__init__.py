"""Compiles, loads and launches CUDA code. It knows no kernel; its csrc/ holds the headers that all kernels share."""
