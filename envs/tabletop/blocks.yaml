# Three blocks. The tasks share their starts, so only the instruction tells them apart.
format: 1
regions:
  middle: {x: [-0.08, 0.1], y: [-0.14, 0.14]}
objects:
  red_block: {shape: box, size: [0.04, 0.04, 0.04], color: "#e02020", region: middle}
  green_block: {shape: box, size: [0.04, 0.04, 0.04], color: "#20b030", region: middle}
  blue_block: {shape: box, size: [0.04, 0.04, 0.04], color: "#2040e0", region: middle}
tasks:
  lift_red_block:
    instruction: pick up the red block
    goal: [lifted red_block]
    max_steps: 40
  lift_green_block:
    instruction: pick up the green block
    goal: [lifted green_block]
    max_steps: 40
  lift_blue_block:
    instruction: pick up the blue block
    goal: [lifted blue_block]
    max_steps: 40
  stack_red_on_blue:
    instruction: put the red block on the blue block
    goal: [on red_block blue_block]
  stack_blue_on_red:
    instruction: put the blue block on the red block
    goal: [on blue_block red_block]
