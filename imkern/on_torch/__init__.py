"""The back ends, autograd and CUDA graphs. Nothing here knows transformers."""
