"""Methods, which edit the forward pass. Importing a method class does not import torch."""
