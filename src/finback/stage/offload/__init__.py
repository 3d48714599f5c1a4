"""Hot and cold experts: a cache on the GPU in front of the file's experts in host memory."""
