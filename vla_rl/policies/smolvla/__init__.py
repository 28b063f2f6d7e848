"""SmolVLA: the first layers of SmolVLM2, and a flow-matching action expert, in LeRobot's layout."""
