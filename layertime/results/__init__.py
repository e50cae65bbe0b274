"""Records of measurements, and what can be derived from them."""
