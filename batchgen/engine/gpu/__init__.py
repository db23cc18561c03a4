"""What goes around the kernels on a GPU: staging, CUDA graphs, sampling, overlap and the cache's size."""
