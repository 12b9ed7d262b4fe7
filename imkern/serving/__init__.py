"""Inference with one packing for the whole encoder and, on a GPU, CUDA graphs."""
