"""Pipeline parallelism: stages in a row, and the copies between them."""
