"""Helps torch.export with the models that it cannot trace alone, and says why others fail."""
