<!-- The table's top is z = 0. x points at the scene camera and y to the robot's left, as in LIBERO. -->
<mujoco model="tabletop">
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast" cone="elliptic" impratio="10"/>
  <size memory="1M"/>
  <visual>
    <!-- Shadows and multisampling cost several times the rest of a frame on a CPU. -->
    <quality shadowsize="0" offsamples="0" numslices="16" numstacks="4" numquads="1"/>
    <headlight ambient="0.5 0.5 0.5" diffuse="0.5 0.5 0.5" specular="0 0 0"/>
    <map znear="0.005"/>
  </visual>
  <statistic extent="1" center="0 0 0"/>
  <default>
    <geom solref="0.01 1"/>
    <default class="finger">
      <joint type="slide" range="0 0.045" armature="0.2"/>
      <geom type="box" size="0.012 0.004 0.03" mass="0.05" condim="4" friction="1.5 0.02 0.001" rgba="0.15 0.15 0.15 1"/>
    </default>
    <default class="slide"><position kp="3000" kv="190" forcerange="-40 40"/></default>
    <default class="hinge"><position kp="20" kv="3"/></default>
  </default>
  <worldbody>
    <geom name="table" type="plane" size="1 1 1" rgba="0.72 0.66 0.58 1"/>
    <camera name="scene" pos="0.36 0 0.52" xyaxes="0 1 0 -0.78 0 0.62" fovy="45"/>
    <!-- The hand's origin lies between the fingertips. -->
    <body name="hand" gravcomp="1">
      <joint name="x" type="slide" axis="1 0 0" range="-0.32 0.32"/>
      <joint name="y" type="slide" axis="0 1 0" range="-0.32 0.32"/>
      <joint name="z" type="slide" axis="0 0 1" range="0 0.3"/>
      <joint name="roll" axis="1 0 0" range="-0.8 0.8" armature="0.01"/>
      <joint name="pitch" axis="0 1 0" range="-0.8 0.8" armature="0.01"/>
      <joint name="yaw" axis="0 0 1" range="-2.4 2.4" armature="0.01"/>
      <geom name="palm" type="box" size="0.012 0.053 0.008" pos="0 0 0.058" mass="1" rgba="0.9 0.9 0.9 1"/>
      <geom type="box" size="0.01 0.01 0.03" pos="0 0 0.096" mass="0.1" contype="0" conaffinity="0" rgba="0.9 0.9 0.9 1"/>
      <camera name="wrist" pos="0.055 0 0.065" xyaxes="0 1 0 -0.94 0 0.34" fovy="90"/>
      <body name="left" gravcomp="1">
        <joint name="left" class="finger" axis="0 1 0"/>
        <geom name="left" class="finger" pos="0 0.004 0.02"/>
      </body>
      <body name="right" gravcomp="1">
        <joint name="right" class="finger" axis="0 -1 0"/>
        <geom name="right" class="finger" pos="0 -0.004 0.02"/>
      </body>
    </body>
  </worldbody>
  <contact><exclude body1="left" body2="right"/></contact>
  <equality><joint joint1="left" joint2="right" solref="0.01 1"/></equality>
  <actuator>
    <position joint="x" class="slide"/>
    <position joint="y" class="slide"/>
    <position joint="z" class="slide"/>
    <position joint="roll" class="hinge"/>
    <position joint="pitch" class="hinge"/>
    <position joint="yaw" class="hinge"/>
    <position joint="left" kp="400" kv="18"/>
    <position joint="right" kp="400" kv="18"/>
  </actuator>
</mujoco>
