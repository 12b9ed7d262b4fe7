"""A model as an ONNX graph, checked in onnxruntime."""
