"""A rasteriser that follows MuJoCo's OpenGL renderer closely, and needs no OpenGL. `renderer.py` has its stages."""
