# Groceries, a plate and a mat.
format: 1
regions:
  counter: {x: [-0.08, 0.1], y: [-0.07, 0.07]}
  plate_spot: {x: [-0.04, 0.06], y: [0.15, 0.18]}
  mat: {x: [-0.05, 0.07], y: [-0.22, -0.12], color: "#306080"}
objects:
  can: {shape: cylinder, size: [0.04, 0.04, 0.055], color: "#d04010", region: counter}
  butter: {shape: box, size: [0.06, 0.035, 0.03], color: "#f0d020", region: counter, yaw: 40}
  plate: {shape: cylinder, size: [0.11, 0.11, 0.012], color: white, region: plate_spot}
tasks:
  can_on_plate:
    instruction: put the can on the plate
    goal: [on can plate]
  butter_on_plate:
    instruction: put the butter on the plate
    goal: [on butter plate]
  can_on_mat:
    instruction: put the can on the mat
    goal: [in can mat]
  set_the_table:
    instruction: put the butter on the plate and the can on the mat
    goal: [on butter plate, in can mat]
    max_steps: 160
