"""`NetSpec` in, `Plan` out: shapes, splits, gradients and storage. Nothing is allocated."""
