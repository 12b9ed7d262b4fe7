"""The IM connection: settings, the layer's four passes, solvers and the autograd binding."""
