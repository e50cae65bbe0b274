"""The picture of im2col. `layout.py` makes a scene, which is drawn still or as a live SVG."""
