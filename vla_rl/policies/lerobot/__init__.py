"""The files beside the weights in LeRobot's layout, which are the same for all of its families."""
