"""Drawing MuJoCo scenes."""
