"""Caffe's text format, read into a `NetSpec` and printed from one."""
