"""The built-in suite: a floating two-finger gripper over a table, with tasks read from YAML."""
