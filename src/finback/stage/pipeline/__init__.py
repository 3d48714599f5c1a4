"""Pipeline parallelism: consecutive stages, and the copies between them."""
