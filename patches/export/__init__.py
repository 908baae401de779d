"""torch.export, and the other ways to convert a model."""
