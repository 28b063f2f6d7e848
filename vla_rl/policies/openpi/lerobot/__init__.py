"""LeRobot's layout of pi0 and pi0.5, from its release 0.3 on."""
