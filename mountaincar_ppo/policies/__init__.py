"""Inference with a saved policy in NumPy, and its export to ONNX."""
