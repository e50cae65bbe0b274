"""A simulated GPU under the real CuPy. It shows that results are right; its times mean nothing."""
