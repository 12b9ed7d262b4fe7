"""Running a plan on torch's tensors: from Python, or as a CUDA graph."""
