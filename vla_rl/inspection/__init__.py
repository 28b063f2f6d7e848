"""`vla-rl render`: one recorded episode as a video of every camera, beside plots of its actions and values."""
