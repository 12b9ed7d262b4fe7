"""A layer on live weights, and the `torch.library` ops that train and compile it."""
