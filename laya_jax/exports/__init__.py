"""Writing a model for other runtimes: ONNX, StableHLO and the web."""
