"""What the PyTorch formats share: one tracer, one training step and one lowering of the primitives."""
