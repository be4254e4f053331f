name: CI

on:
  push:
    branches: [main, "release/**"]
  pull_request:

permissions:
  contents: read

jobs:
  core:
    runs-on: ubuntu-latest
    outputs:
      lanes: ${{ steps.select.outputs.lanes }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The last releases are read from the history.
      - uses: mamba-org/setup-micromamba@v2 # For actionlint.
      - id: select
        env:
          # Empty for a push, which therefore runs every lane on the exact head.
          BASE: ${{ github.event.pull_request.base.sha }}
        run: echo "lanes=$(ci/lane --changed "$BASE")" >> "$GITHUB_OUTPUT"
      - run: .ci/run --no-lanes

  lane:
    needs: core
    if: needs.core.outputs.lanes != '[]'
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        lane: ${{ fromJSON(needs.core.outputs.lanes) }}
    env:
      LANE: ${{ matrix.lane }}
    steps:
      - uses: actions/checkout@v4
      - if: matrix.lane == 'cpu'
        run: sudo apt-get update && sudo apt-get install -y g++-aarch64-linux-gnu qemu-user
      - run: ci/lane "$LANE" --stand-in

  ray:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: ci/ray

  # HARDWARE_LANES is a JSON list of the lanes that have a runner with that label.
  hardware:
    needs: core
    if: vars.HARDWARE_LANES != '' && !github.event.pull_request.head.repo.fork
    strategy:
      fail-fast: false
      matrix:
        lane: ${{ fromJSON(vars.HARDWARE_LANES) }}
    runs-on: [self-hosted, "${{ matrix.lane }}"]
    env:
      LANE: ${{ matrix.lane }}
    steps:
      - uses: actions/checkout@v4
      - if: contains(fromJSON(needs.core.outputs.lanes), matrix.lane)
        run: ci/lane "$LANE"
