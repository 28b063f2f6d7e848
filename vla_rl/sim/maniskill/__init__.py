"""ManiSkill 3: its tabletop tasks and its digital twins of the Bridge dataset."""
