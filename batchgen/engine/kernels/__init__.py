"""The operations that a model is made of, behind one interface (`interface.Kernels`)."""
