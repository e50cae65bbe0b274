"""Records of measurements, their files, and what can be derived from them."""
