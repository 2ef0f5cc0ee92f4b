"""Frozen networks on ONNX Runtime, built from their stored weights. Nothing here needs torch."""
