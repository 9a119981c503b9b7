"""The network as an ONNX graph of standard ops."""
