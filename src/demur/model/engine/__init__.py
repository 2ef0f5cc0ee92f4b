"""Frozen networks on ONNX Runtime. Nothing here needs torch."""
