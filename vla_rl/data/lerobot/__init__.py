"""Reading LeRobot datasets, v2.0 to v3.0, with their images in videos or in the tables."""

from vla_rl.data.lerobot.reader import find_shards, is_dataset, open_dataset

__all__ = ["find_shards", "is_dataset", "open_dataset"]
