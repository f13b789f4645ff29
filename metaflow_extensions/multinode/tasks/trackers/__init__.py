"""Makes one training one run in MLflow, Weights & Biases and TensorBoard, for code that reports to them."""
