"""Which setting to serve a model in, from the time that it takes to answer its user's texts."""

OURS = "imkern"
RIVALS = {
    "transformers": ("fp32", "bf16", "fp16"),
    "onnxruntime": ("fp32", "int8"),  # its CPU provider has no 16-bit products
    "openvino": ("fp32", "bf16", "int8"),
}
"""The precisions in which each is timed."""
