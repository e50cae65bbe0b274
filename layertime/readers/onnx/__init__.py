"""Reads an ONNX model as a `NetSpec`. `reader.py` lists the steps. It needs the `onnx` extra."""
