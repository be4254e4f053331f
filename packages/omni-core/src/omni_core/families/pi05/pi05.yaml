# Pi0.5: a robot's next actions, from its cameras, its state and an instruction.
version: 1
stages:
  - stage_id: 0
    kind: action
    model: lerobot/pi05_base
