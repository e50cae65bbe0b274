"""Runs a model in ONNX Runtime or PyTorch, and bills the time to the model's own layers."""
